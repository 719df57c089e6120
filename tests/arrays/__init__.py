import pytest

parametrize_backends = pytest.mark.parametrize("backend", ["llvm", "eager"])
