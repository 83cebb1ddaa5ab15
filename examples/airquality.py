"""Which weather goes with high ozone in New York?"""

import jaxtree as jt

tree = jt.ctree("Ozone ~ .", jt.datasets.airquality())
print(tree)
print(tree.tests(1))
