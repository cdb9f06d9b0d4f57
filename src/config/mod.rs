//! Reads `lever.yaml` into checked types.
//!
//! `yaml` parses the file into the types of `raw`. `instance`, `agents`, `broker` and `tools` check
//! those and build the types of `model`. `filesystem` and `mounts` then check the paths on disk.
//!
//! To add a key: declare it in `raw`, check it in its section's module, store it in `model`, print
//! it in `effective`, describe it in `docs/config.md` and regenerate `docs/lever.schema.json`.

mod agent_settings;
mod agents;
mod applied;
mod broker;
mod edit;
mod effective;
mod filesystem;
mod findings;
pub mod generated;
mod hide;
mod hosts;
mod init;
mod instance;
mod load;
mod model;
mod mounts;
mod names;
mod notes;
mod owner;
mod paths;
mod raw;
mod schema;
mod secrets;
#[cfg(test)]
mod tests;
mod tools;
mod units;
mod unknown_keys;
mod values;
pub mod yaml;

pub use applied::{
    applied_in, configs_in, load_applied, load_for_control, record_allowed_hosts, record_applied,
    require_own_state, trees_of,
};
pub use edit::{allow_host, remove_host};
pub use effective::effective;
pub use init::{default_backend, init, name_from_dir};
pub use load::{FILE_NAME, load, load_strictly, load_unchecked};
pub use model::*;
pub use mounts::{mount_faults, require_mounts};
pub use notes::{NOT_STDIO, notes};
pub use owner::{give_to_unprivileged_owner, unprivileged_owner};
pub use paths::{SHARE_RECORD, STATE_DIR};
pub use schema::schema;
pub use secrets::{parse as parse_secret, read_secret};
pub use units::parse_duration;
pub use values::{AgentName, Port, TreePath};
