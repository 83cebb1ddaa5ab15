"""Which office workers report which symptoms? A simulated survey with six correlated outcomes."""

import jaxtree as jt

survey = jt.datasets.simulated_survey()  # 6,800 respondents; 22 questions, with some answers missing
tree = jt.multibinary_tree("headache + nose + chest + flu + eyes + skin ~ .", survey)

print(tree)
print(tree.path().head(8).round(1))
print(tree.incidence().join(tree.association()).round(2))
