"""Stand-ins for mamba_ssm, causal_conv1d, fla and the compiled scan modules, over ssmrt's ops."""

from ssmrt.export.mamba_stand_ins.installation import stand_ins
from ssmrt.export.mamba_stand_ins.rebinding import rebound

__all__ = ["rebound", "stand_ins"]
