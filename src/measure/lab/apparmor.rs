//! Writes an AppArmor profile that exempts Lever from Ubuntu's restriction on user namespaces.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::util::{crypto, text};

const RESTRICTION_SYSCTL: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";

/// The profile for the running executable.
pub fn profile() -> Result<String> {
    profile_for(&std::env::current_exe()?.canonicalize()?)
}

/// The command that installs the profile, if this host has the restriction.
pub fn install_command() -> Option<String> {
    if std::fs::read_to_string(RESTRICTION_SYSCTL).ok()?.trim() != "1" {
        return None;
    }
    let program = std::env::current_exe().ok()?.canonicalize().ok()?;
    let lever = text::shell_word(program.to_str()?);
    let file = format!("/etc/apparmor.d/{}", name(&program));
    Some(format!(
        "{lever} doctor --apparmor-profile | sudo tee {file} && sudo apparmor_parser --replace {file}"
    ))
}

/// The name depends on the executable's path, so that the profile for a development build does not
/// replace the profile for an installed Lever.
fn name(program: &Path) -> String {
    format!(
        "lever-{}",
        &crypto::digest(program.as_os_str().as_encoded_bytes())[..8]
    )
}

fn profile_for(program: &Path) -> Result<String> {
    // AppArmor reads other characters as patterns or variables, which could match other programs.
    let is_literal = |path: &&str| {
        path.chars()
            .all(|c| c.is_alphanumeric() || "/-_.+@ ".contains(c))
    };
    let path = program.to_str().filter(is_literal).unwrap_or_default();
    ensure!(
        !path.is_empty(),
        "AppArmor cannot name {} literally; move Lever to a path of letters, digits and -_.+@",
        program.display()
    );
    Ok(format!(
        "# Lets this Lever, and what it starts, make user namespaces. Whoever can replace the file can too.\n\
         abi <abi/4.0>,\n\nprofile {} \"{path}\" flags=(unconfined) {{\n  userns,\n}}\n",
        name(program)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_is_for_one_path_and_never_a_pattern() {
        assert!(
            profile_for("/home/a b/lever".as_ref())
                .unwrap()
                .contains(" \"/home/a b/lever\" flags=")
        );
        for path in [
            "/home/*/lever",
            "/a{b,c}/lever",
            "/a\" {}/lever",
            "/@{HOME}/lever",
            "/a\n/lever",
        ] {
            assert!(profile_for(path.as_ref()).is_err(), "{path}");
        }
    }
}
