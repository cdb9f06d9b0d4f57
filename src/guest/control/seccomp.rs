//! Builds the containers' seccomp profile: podman's default, but without creating user namespaces.
//!
//! A mount point cannot be renamed, but only within the mount namespace that holds the mount. In a
//! new user namespace, a process could create another mount namespace, and rename a read-only
//! directory from there.

use anyhow::{Context, Result};
use serde_json::{Value, json};

const DEFAULT: &str = "/usr/share/containers/seccomp.json";
const CALLS: [&str; 3] = ["clone", "unshare", "clone3"];

pub fn profile() -> Result<Value> {
    let default = std::fs::read(DEFAULT).with_context(|| format!("cannot read {DEFAULT}"))?;
    let profile = without_user_namespaces(serde_json::from_slice(&default)?);
    profile.with_context(|| format!("{DEFAULT} is not an allowlist"))
}

/// Denies `CLONE_NEWUSER`. A seccomp filter cannot read the flags of `clone3`, so `clone3` fails
/// with ENOSYS, and programs fall back to `clone`.
fn without_user_namespaces(mut profile: Value) -> Option<Value> {
    (profile["defaultAction"] == "SCMP_ACT_ERRNO").then_some(())?;
    profile["defaultErrnoRet"] = libc::ENOSYS.into();
    profile["defaultErrno"] = "ENOSYS".into();
    let rules = profile["syscalls"].as_array_mut()?;
    for rule in rules.iter_mut() {
        rule["names"]
            .as_array_mut()?
            .retain(|name| CALLS.iter().all(|call| name != call));
    }
    rules.retain(|rule| rule["names"] != json!([]));
    let flag_is = |set| json!([{"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": libc::CLONE_NEWUSER, "valueTwo": set}]);
    rules.extend([
        json!({"names": CALLS[..2], "action": "SCMP_ACT_ALLOW", "args": flag_is(0)}),
        json!({"names": CALLS[..2], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::EPERM, "args": flag_is(libc::CLONE_NEWUSER)}),
    ]);
    Some(profile)
}
