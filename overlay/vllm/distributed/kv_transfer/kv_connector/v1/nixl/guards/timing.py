# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Every interval that a guard keeps, in seconds, with its reason."""

# How often loads, pushes and registrations are looked at, and writes that were put off
# are tried again. That is often enough for deadlines of seconds.
REVIEW_INTERVAL_S = 0.1
# How often the log repeats which peers are stuck.
STUCK_LOG_INTERVAL_S = 60.0

# --- Peers

# A handshake that fails sooner is cheap to repeat.
SLOW_HANDSHAKE_S = 2.0
# How long a slow failure is reused: long enough for the queued loads to fail, and short
# beside an engine's restart.
FAILED_HANDSHAKE_TTL_S = 1.0
# The wait between searches for a lost peer is this share of the time since the break,
# up to a limit.
SEARCH_BACKOFF, LONGEST_SEARCH_WAIT_S = 0.25, 30.0
# Longer than the LIBFABRIC backend's own wait for a connection.
LIBFABRIC_STUCK_AFTER_S = 70
# As long as a handshake waits for a side channel.
LIBFABRIC_CONNECT_S = 5
# After this long without the parameters of a list's later prompts, they are computed.
LIST_QUERY_TIMEOUT_S = 5.0

# --- A pull

# How long to wait for a confirmation, rather than a whole step. While other reads are
# moving, it may be queued behind them.
CONFIRM_WAIT_S, CONFIRM_WAIT_BEHIND_READS_S = 0.01, 0.001
# Short beside a round trip.
CONFIRM_POLL_INTERVAL_S = 0.00005

# --- A push, on its consumer

# How often the board is read. Most pushes end sooner, and then cost no question.
ASK_INTERVAL_S = 0.25
# How often a registration, or a cancellation, is repeated.
REPEAT_INTERVAL_S = 2.0
# Long enough for a live producer to acknowledge that we have given up.
STALLED_AFTER_S = 2.0
# The same, and for a write that was going well to end.
STALLED_AFTER_ABORT_S = 10.0
# A board that leaves a question unanswered for so long may have died. Over RDMA the
# connection shows that only some 8 s later, when a deleted pod's address has gone.
SILENT_AFTER_S = 0.2
# How long to wait for a prefill to reach its engine, if no router has promised one.
PREFILL_WAIT_S = 3.0

# --- A push, on its producer

# No write starts on an older registration, if its consumer repeats it. Consumers rely
# on this to know when a producer that looks gone can no longer write.
REGISTRATION_LEASE_S = 5.0
# How long to keep a registration whose consumer would not hear of its end.
UNWATCHED_TTL_S = 480.0
# How long a registration waits for its own prefill to arrive, when one with the same id
# has another input, or has expired.
OWN_PREFILL_WAIT_S = 0.5
# How long a prefill may trail its registration before the consumer is told.
ABSENT_AFTER_S = 1.0
# How long it may trail the news that its decode leg was refused.
REJECTED_TTL_S = 10.0
# How long a finished prefill waits for a first sign of its decode leg, if nothing would
# tell us that the leg was refused.
UNAWAITED_TTL_S = 3.0
# Far longer than a consumer with free blocks takes to claim a prefill.
BLOCKED_AFTER_S = 2.0
