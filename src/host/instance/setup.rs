//! The shell scripts that set a guest up, whichever backend runs it.

use std::sync::LazyLock;

use crate::policy::{Family, guard, restore_text};
use crate::util::files;
use crate::util::text::shell_word;

/// What a jail needs beyond a booting Debian.
pub const PACKAGES: &str = "busybox-static ca-certificates catatonit crun dbus-user-session iproute2 iptables \
                            libpam-systemd nftables passt podman uidmap";

/// Makes a root built by mmdebstrap bootable.
pub const IMAGE: &str = include_str!("../../guest/setup/image.sh");

/// Root's `PATH` in every guest call.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

/// Runs a command as the run user, with a fixed environment.
pub const AS_USER: &str = "/usr/local/sbin/lever-as-user";

static PROVISIONING: LazyLock<(String, String)> = LazyLock::new(|| {
    let [guard6, guard4] = Family::BOTH.map(|family| restore_text(&guard(family), &[]));
    let inputs = [
        ("PACKAGES", PACKAGES),
        ("GUARD4", &guard4),
        ("GUARD6", &guard6),
    ];
    let script = with_inputs(&inputs, include_str!("../../guest/setup/provision.sh"));
    let version = files::digest(script.as_bytes());
    (with_inputs(&[("RECIPE", &version)], &script), version)
});

/// Does nothing in a guest that this version of it has already provisioned.
pub fn provision() -> String {
    let (script, version) = &*PROVISIONING;
    format!(
        "if [ \"$(cat /var/lib/lever/provisioned 2>/dev/null)\" != {version} ]; then\n{script}fi\n"
    )
}

pub fn run_user(uid: u32, gid: u32) -> String {
    with_inputs(
        &[("RUN_UID", &uid.to_string()), ("RUN_GID", &gid.to_string())],
        include_str!("../../guest/setup/run-user.sh"),
    )
}

/// Expects the program on stdin.
pub fn install_agent(sha256: &str) -> String {
    with_inputs(
        &[("AGENT", sha256)],
        include_str!("../../guest/setup/agent.sh"),
    )
}

/// Puts a script in a subshell, behind assignments to its variables.
pub fn with_inputs(inputs: &[(&str, &str)], script: &str) -> String {
    let assignments: String = inputs
        .iter()
        .map(|(name, value)| format!("{name}={}\n", shell_word(value)))
        .collect();
    format!("(\n{assignments}{script}\n)\n")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::host::programs;

    #[test]
    fn any_text_reaches_a_script_unchanged() {
        let hostile = "a'b\"$(exit 1)`x`\\\n; é*";
        let script = with_inputs(&[("WORD", hostile)], "printf %s \"$WORD\"");
        assert_eq!(
            programs::command("sh")
                .args(["-c", &script])
                .run(Duration::from_secs(60))
                .unwrap(),
            hostile
        );
    }
}
