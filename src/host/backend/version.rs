//! Parses and compares the version numbers of the backends' programs.

use anyhow::{Result, bail, ensure};

/// Returns the first dotted number in a program's version banner. Fails if that version is older
/// than `oldest`.
pub fn parse_at_least(banner: &str, program: &str, oldest: &[u32]) -> Result<String> {
    let dotted = |word: &&str| word.contains('.') && word.starts_with(|c: char| c.is_ascii_digit());
    let Some(version) = banner
        .split([' ', '\n', '('])
        .map(|word| word.trim_start_matches('v'))
        .find(dotted)
    else {
        bail!(
            "cannot find {program}'s version in: {}",
            crate::util::text::clip(banner, 200)
        );
    };
    let floor = oldest
        .iter()
        .map(u32::to_string)
        .collect::<Vec<_>>()
        .join(".");
    ensure!(
        !is_before(version, oldest),
        "{program} {version} is too old; install {floor} or later"
    );
    Ok(version.to_owned())
}

pub fn is_before(version: &str, other: &[u32]) -> bool {
    let numbers = version
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|number| number.parse::<u32>().ok());
    numbers.lt(other.iter().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_found_and_compared_as_numbers() {
        assert_eq!(
            parse_at_least(
                "QEMU emulator version 10.0.2 (Debian 1:10.0)",
                "QEMU",
                &[6, 2]
            )
            .unwrap(),
            "10.0.2"
        );
        assert_eq!(
            parse_at_least(
                "Version: 2.2.5 (2020500)\nCommit: 1",
                "OrbStack",
                &[2, 1, 1]
            )
            .unwrap(),
            "2.2.5"
        );
        let old = parse_at_least("limactl version 1.2.1", "Lima", &[2, 0]).unwrap_err();
        assert_eq!(
            old.to_string(),
            "Lima 1.2.1 is too old; install 2.0 or later"
        );
        assert!(parse_at_least("HEAD", "Lima", &[2, 0]).is_err());
    }
}
