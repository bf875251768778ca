# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The process that talks to the store, and what it shares with the engine.

InfiniStore's client has no timeouts, never returns from reading a missing key, and
exits the process if the server dies during a read. So it runs in a process that the
engine can kill. That process may have another Python than the engine, because
InfiniStore has no wheels for recent ones: nothing in this package imports vLLM.
"""
