"""The trees and the forest as scikit-learn estimators."""

from jaxtree.sklearn.conditional import CForestClassifier, CForestRegressor, CTreeClassifier, CTreeRegressor
from jaxtree.sklearn.mixed import LMERTreeRegressor

__all__ = ["CForestClassifier", "CForestRegressor", "CTreeClassifier", "CTreeRegressor", "LMERTreeRegressor"]
