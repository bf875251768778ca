# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which attention backends store a page row by row, so that it can be cut anywhere."""

# The backends that store a row as its K and then its V, or as MLA's latent vector.
_BY_ROW = {
    "CUTLASS_MLA",
    "FLASHINFER",
    "FLASHINFER_MLA",
    "FLASHINFER_MLA_SPARSE",
    "FLASHINFER_MLA_SPARSE_SM90",
    "FLASHMLA",
    "FLASHMLA_SPARSE",
    "FLASH_ATTN",
    "FLASH_ATTN_DIFFKV",
    "FLASH_ATTN_MLA",
    "FLASH_ATTN_MLA_SPARSE",
    "FLASH_ATTN_MLA_SPARSE_FA4",
    "FLEX_ATTENTION",
    "ROCM_AITER_MLA",
    "TOKENSPEED_MLA",
    "TRITON_ATTN",
    "TRITON_ATTN_DIFFKV",
    "TRITON_FLASHINFER",
    "TRITON_FLASH_ATTN",
    "TRITON_MLA",
    "XPU_ATTN",
}
# Other platforms have kernels of their own under these names.
_BY_ROW_ON_CUDA = {"KPOOL_TAIL", "QWEN4_EXP_QSA_INDEXER", "QWEN4_EXP_QSA_TRITON"}


def is_row_backend(name: str, on_cuda: bool) -> bool:
    """Whether the backend stores a page as one row for each token, in order.

    Valid only for 16-bit caches, and for FP8 with one scale for each tensor.
    """
    return name in _BY_ROW or (on_cuda and name in _BY_ROW_ON_CUDA)
