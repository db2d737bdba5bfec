"""Keeping a PyTorch storage's bytes in place. The extension imports this for its first tensor."""

import contextlib
import sys
from typing import Any, NoReturn


def _refuse(*arguments: object, **options: object) -> NoReturn:
    raise BufferError(
        "pinfold holds this storage, which cannot be resized or moved to shared memory; first wait"
        " for its transfers, and close its leases, regions and segments"
    )


def hold(storage: Any) -> None:
    """Hides the methods that free the bytes. The last holder deletes these attributes again."""
    storage.resize_ = _refuse
    if storage.device.type != "cpu":
        return
    if not storage.is_shared():
        storage._share_fd_cpu_ = storage._share_filename_cpu_ = _refuse
    # Tensor.resize_() and out= resize in C++, and numpy() alone sets the flag that stops them.
    if storage.resizable():
        torch = sys.modules["torch"]
        with contextlib.suppress(RuntimeError):  # NumPy is not installed.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
