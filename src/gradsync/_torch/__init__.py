"""Every private torch name that gradsync uses. The tests in `tests/torch_private` notice when one changes."""

import torch.utils._cxx_pytree  # noqa: F401  (It mirrors torch's registered classes into optree's namespace.)
