"""torch.distributed.checkpoint, which steps an optimizer on zeros to allocate the state that it saves or loads."""

from types import FrameType

# Schedulers and other wrappers put frames between it and the optimizer.
_DEEPEST_CALLER = 8


def is_allocating_state(step: FrameType) -> bool:
    frame = step.f_back
    for _ in range(_DEEPEST_CALLER):
        if frame is None or frame.f_code.co_name == "_init_optim_state":
            return frame is not None
        frame = frame.f_back
    return False
