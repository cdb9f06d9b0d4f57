//! Lever's parsers, compiled from its own source files without the rest of the package.

#[path = "../../src/host"]
pub mod host {
    pub mod network {
        pub mod messages;

        pub mod process {
            pub mod filter;
            pub mod wire;
        }
    }
}

#[path = "../../src/policy/mod.rs"]
pub mod policy;

#[path = "../../src/protocol"]
pub mod protocol {
    pub mod egress;
    pub mod json;
    mod reason;
    pub mod rpc;
    pub mod token;

    pub use reason::{Reason, Refusal, quoted};

    crate::util::text::display_as_serialized!(Reason);
}

#[path = "../../src/util"]
pub mod util {
    pub mod ci_log;
    pub mod text;
}
