//! The scripts in `guest/setup/`, with their inputs filled in. Every backend uses them.

use std::sync::LazyLock;

use crate::policy::{Family, boot_guard, restore_text};
use crate::protocol::control::ATTACHED_IMAGE;
use crate::protocol::copy::GUEST_DIR;
use crate::util::crypto;
use crate::util::text::shell_word;

/// The packages that a jail needs, besides those that boot Debian.
pub const PACKAGES: &str = "busybox-static ca-certificates catatonit crun dbus-user-session iproute2 iptables \
                            libpam-systemd nftables passt podman uidmap";

/// The scripts that make a root file system from mmdebstrap bootable.
pub const IMAGE: &str = concat!(
    include_str!("../../guest/setup/image.sh"),
    include_str!("../../guest/setup/initramfs.sh")
);

/// The script, and the hash that identifies this version of it.
static PROVISIONING: LazyLock<(String, String)> = LazyLock::new(|| {
    let [guard6, guard4] = Family::BOTH.map(|family| restore_text(&boot_guard(family), &[]));
    let inputs = [
        ("PACKAGES", PACKAGES),
        ("GUARD4", &guard4),
        ("GUARD6", &guard6),
    ];
    let script = with_inputs(&inputs, include_str!("../../guest/setup/provision.sh"));
    let version = crypto::digest(script.as_bytes());
    (with_inputs(&[("RECIPE", &version)], &script), version)
});

/// The script does nothing in a guest where the same version has already run.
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

/// The script must run before [`provision`], which takes the network from a stock guest.
pub const INSTALL_GIT: &str = include_str!("../../guest/setup/install-git.sh");

pub fn private_copy() -> String {
    with_inputs(
        &[("DIR", GUEST_DIR)],
        include_str!("../../guest/setup/private-copy.sh"),
    )
}

pub fn mount_ready_image() -> String {
    with_inputs(
        &[("AT", ATTACHED_IMAGE)],
        include_str!("../../guest/setup/mount-ready-image.sh"),
    )
}

/// The script reads `lever-agent` from stdin, and installs it at `helper`.
pub fn install_helper(helper: &str) -> String {
    with_inputs(
        &[("HELPER", helper)],
        include_str!("../../guest/setup/control.sh"),
    )
}

/// The script makes the program at `helper` available to containers.
pub fn install_agent(helper: &str) -> String {
    with_inputs(
        &[("HELPER", helper)],
        include_str!("../../guest/setup/agent.sh"),
    )
}

/// Wraps a script in a subshell that first assigns `inputs`, quoted, to variables.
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
