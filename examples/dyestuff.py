"""Do batches of dyestuff differ? A one-way ANOVA beside the random-intercept model."""

import jaxtree as jt

data = jt.datasets.dyestuff()

# The ANOVA asks whether these six batches differ.
fixed = jt.lmer("Yield ~ Batch", data)
table = jt.anova(fixed)
print(table, end="\n\n")

# The mixed model asks how much batches differ in general.
mixed = jt.lmer("Yield ~ 1 + (1 | Batch)", data)
print(mixed.summary(), end="\n\n")

# In a balanced design the two agree: the batch variance is the excess of the mean square, per preparation.
from_anova = (table.loc["Batch", "mean_sq"] - fixed.sigma**2) / 5
by_reml = mixed.varcorr()["Batch"].iloc[0, 0]
print(f"batch SD: {from_anova**0.5:.2f} from the ANOVA, {by_reml**0.5:.2f} by REML")
print(f"intraclass correlation: {mixed.icc:.2f}\n")

# It also shrinks each batch's mean towards the grand mean.
data["shrunken"] = mixed.predict()
print(data.groupby("Batch", observed=True).mean())
