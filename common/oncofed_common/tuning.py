"""What torch reads from the environment as it starts. A user's own values win."""

from pathlib import Path

TORCH_ENVIRONMENT = {
    # By default its idle threads spin for milliseconds. Beside another busy program, that makes
    # small operations many times slower.
    "GOMP_SPINCOUNT": "10000",
    # Each large map is fresh memory, and faults on small pages would take a fifth of a 3D pass.
    # Torch warns if the kernel has no huge ones.
    "THP_MEM_ALLOC_ENABLE": str(int(Path("/sys/kernel/mm/transparent_hugepage").exists())),
}
