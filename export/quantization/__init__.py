"""Block-wise 8-bit and 4-bit weights for an exported graph."""

from ssmrt.export.quantization.matrices import Matrix, find_matrices
from ssmrt.export.quantization.rewriting import rewrite
from ssmrt.export.quantization.rounding import Quantization, bits_of, round_matrix

__all__ = ["Matrix", "Quantization", "bits_of", "find_matrices", "rewrite", "round_matrix"]
