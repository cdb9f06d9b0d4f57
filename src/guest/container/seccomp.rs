//! podman's seccomp profile, less the making of user namespaces.
//!
//! A mount point is pinned only in the mount namespace that holds it. With a user namespace, a
//! process can make another, and from there rename a read-only directory away.

use anyhow::{Context, Result};
use serde_json::{Value, json};

const DEFAULT: &str = "/usr/share/containers/seccomp.json";
const CALLS: [&str; 3] = ["clone", "unshare", "clone3"];

pub fn print_profile() -> Result<()> {
    let default = std::fs::read(DEFAULT).with_context(|| format!("cannot read {DEFAULT}"))?;
    let profile = without_user_namespaces(serde_json::from_slice(&default)?);
    Ok(serde_json::to_writer(
        std::io::stdout(),
        &profile.with_context(|| format!("{DEFAULT} is not an allowlist"))?,
    )?)
}

/// A filter cannot read the flags of `clone3`, so that call is made to look absent, and programs fall back to `clone`.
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
