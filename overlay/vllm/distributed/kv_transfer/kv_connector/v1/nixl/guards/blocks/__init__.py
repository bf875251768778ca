# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What keeps blocks out of the pool, and which requests may take the rest."""
