"""The errors that tracing a rule can raise."""


class RuleError(TypeError):
    """A rule does something that cannot be traced. The message names the line."""


class AxisError(RuleError):
    """A rule uses an axis that the parameter does not have, such as `axis=-2` on a vector."""
