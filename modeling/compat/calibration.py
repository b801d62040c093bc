"""What llmcompressor asks of a model while it calibrates."""

import sys

CONTEXT = "llmcompressor.modeling.moe.context"


def calibrates_all_experts() -> bool:
    """Whether every expert should see every token. An expert that saw none would be saved with scales never set."""
    is_set = getattr(sys.modules.get(CONTEXT), "get_calibrate_all_experts_flag", None)
    return is_set is not None and is_set()
