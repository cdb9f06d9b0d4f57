//! Lever's parsers, compiled from its own source files without the rest of the package.

#[path = "../../src/ci_log.rs"]
pub mod ci_log;
#[path = "../../src/egress/mod.rs"]
pub mod egress;
#[path = "../../src/text.rs"]
pub mod text;

#[path = "../../src/wire"]
pub mod wire {
    pub mod json;
    mod reason;
    pub mod rpc;
    pub mod token;

    pub use reason::{Reason, Refusal, quoted};

    crate::text::display_as_serialized!(Reason);
}

/// The one config type that `egress` names.
pub mod config {
    #[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
    pub enum Posture {
        Open,
        Closed,
    }
}
