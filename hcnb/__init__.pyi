# The public names. `x as x` tells a type checker that it is exported.
from . import experiments as experiments
from . import uniform as uniform
from .bounds import risk_bounds as risk_bounds
from .certification import certify as certify
from .coreset import frank_wolfe as frank_wolfe
from .distributions import Ellipsoid as Ellipsoid
from .hessian import diagonal_hessian as diagonal_hessian
from .holdout import holdout_bound as holdout_bound
from .labels.audit import Audit as Audit
from .labels.classifier import ClassifierAudit as ClassifierAudit
from .labels.plan import plan_audit as plan_audit
from .labels.pool import Pool as Pool
from .labels.pool import label_pool as label_pool
from .loading import load as load
from .posterior import fit_posterior as fit_posterior
from .sampling.losses import loss_matrix as loss_matrix
from .tiny import tiny_test_set as tiny_test_set

__version__: str
