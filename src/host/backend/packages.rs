//! Finds the programs that Lever needs on a Linux host, and says which packages provide them.

use std::path::PathBuf;

use anyhow::{Result, anyhow};

use crate::host::programs;

const INSTALLERS: [&str; 3] = [
    "Debian, Ubuntu: sudo apt-get install",
    "Fedora: sudo dnf install",
    "Arch: sudo pacman -S",
];

/// Each program, with its package name for each of [`INSTALLERS`].
const PACKAGES: [(&str, [&str; 3]); 16] = [
    ("apt-get", ["apt", "apt", "apt"]),
    ("dpkg", ["dpkg", "dpkg", "dpkg"]),
    ("fakeroot", ["fakeroot", "fakeroot", "fakeroot"]),
    ("gpgv", ["gpgv", "gnupg2", "gnupg"]),
    ("ip", ["iproute2", "iproute", "iproute2"]),
    ("mke2fs", ["e2fsprogs", "e2fsprogs", "e2fsprogs"]),
    ("mmdebstrap", ["mmdebstrap", "mmdebstrap", "mmdebstrap"]),
    ("mount", ["mount", "util-linux", "util-linux"]),
    ("newuidmap", ["uidmap", "shadow-utils", "shadow"]),
    ("perl", ["perl", "perl", "perl"]),
    ("qemu-img", ["qemu-utils", "qemu-img", "qemu-img"]),
    (
        "qemu-system-aarch64",
        [
            "qemu-system-arm",
            "qemu-system-aarch64",
            "qemu-system-aarch64",
        ],
    ),
    (
        "qemu-system-x86_64",
        ["qemu-system-x86", "qemu-system-x86", "qemu-system-x86"],
    ),
    ("ssh", ["openssh-client", "openssh-clients", "openssh"]),
    (
        "ssh-keygen",
        ["openssh-client", "openssh-clients", "openssh"],
    ),
    ("tar", ["tar", "tar", "tar"]),
];

/// Returns the path of a program. The error lists the commands that install the program.
pub fn require(program: &str) -> Result<PathBuf> {
    programs::find(program).ok_or_else(|| anyhow!(advice(&[program])))
}

/// Fails if any program is missing, and names all the missing programs in one error.
pub fn require_all(programs: &[&str]) -> Result<()> {
    let missing = Vec::from_iter(
        programs
            .iter()
            .copied()
            .filter(|program| programs::find(program).is_none()),
    );
    anyhow::ensure!(missing.is_empty(), advice(&missing));
    Ok(())
}

fn advice(missing: &[&str]) -> String {
    let verb = if missing.len() == 1 { "is" } else { "are" };
    let mut advice = format!(
        "`{}` {verb} not installed; to install:",
        missing.join("`, `")
    );
    for (column, installer) in INSTALLERS.iter().enumerate() {
        let wanted = PACKAGES
            .iter()
            .filter(|(program, _)| missing.contains(program));
        let mut packages = Vec::from_iter(wanted.map(|(_, packages)| packages[column]));
        packages.dedup();
        advice += &format!("\n  {installer} {}", packages.join(" "));
    }
    if missing.contains(&"mmdebstrap") {
        advice += "\nIf your distribution has no mmdebstrap package, try the AUR, or put the script itself on \
                   your PATH: it is one Perl file";
    }
    advice
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_distribution_gets_one_command_with_its_own_names() {
        assert_eq!(
            super::advice(&["ssh", "ssh-keygen", "qemu-img"]),
            "`ssh`, `ssh-keygen`, `qemu-img` are not installed; to install:\n  \
             Debian, Ubuntu: sudo apt-get install qemu-utils openssh-client\n  \
             Fedora: sudo dnf install qemu-img openssh-clients\n  \
             Arch: sudo pacman -S qemu-img openssh"
        );
    }
}
