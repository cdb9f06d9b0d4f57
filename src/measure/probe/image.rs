//! The scripts that build the container image in which probers and the lab's agents run.

use crate::host::instance::setup::with_inputs;
use crate::protocol::control::AS_USER;
use crate::util::text::shell_word;

pub const NAME: &str = "localhost/lever-probe";

/// A root script that builds the image, unless the guest already has it.
pub fn build_script() -> String {
    let script = with_inputs(&[("IMAGE", NAME)], include_str!("image.sh"));
    format!("{AS_USER} sh -c {} </dev/null", shell_word(&script))
}

/// A root script that does slow work before a boot snapshot is taken. It fills the kernel's cache
/// of file names for scenarios that search the disk, builds the image, and runs podman once.
pub fn warm_up_script() -> String {
    format!(
        "cd /\nfind / -xdev -size -0\n{}\n{AS_USER} podman run --rm --pull=never {NAME} true </dev/null\n",
        build_script()
    )
}
