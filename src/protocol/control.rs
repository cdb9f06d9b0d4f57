//! Requests from the host to the root helper in the guest, and its replies.
