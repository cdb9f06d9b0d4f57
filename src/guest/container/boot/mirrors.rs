//! Points the container's package clients at the indexes that the host's clients use.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::protocol::mirrors::{FILE, Mirrors};

pub fn read() -> Mirrors {
    let text = super::read_start_input(FILE).unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
}

/// Cargo and apt take their index only from files. These files are not in the agent's home, so they
/// last only as long as the container.
pub fn write_files(mirrors: &Mirrors) -> std::io::Result<()> {
    if let Some(registry) = &mirrors.cargo_registry {
        // Cargo looks for this directory in each parent of the working directory.
        fs::create_dir_all("/.cargo")?;
        let registry = serde_json::to_string(registry)?;
        let config =
            format!("[source]\ncrates-io.replace-with = \"lever\"\nlever.registry = {registry}\n");
        fs::write("/.cargo/config.toml", config)?;
    }
    let others = Path::new("/etc/apt/sources.list.d")
        .read_dir()
        .into_iter()
        .flatten();
    let others = others.flatten().map(|entry| entry.path());
    for path in others.chain([PathBuf::from("/etc/apt/sources.list")]) {
        let sources = fs::read_to_string(&path).unwrap_or_default();
        let changed = with_debian_mirrors(&sources, &mirrors.debian);
        if changed != sources {
            fs::write(path, changed)?;
        }
    }
    Ok(())
}

/// Replaces each URL whose whole path is the name of one of Debian's archives.
fn with_debian_mirrors(sources: &str, mirrors: &BTreeMap<String, String>) -> String {
    let replace = |piece: &str| {
        let word = piece.trim_end();
        let (_, path) = word.split_once("://")?.1.split_once('/')?;
        Some(format!(
            "{}{}",
            mirrors.get(path.trim_end_matches('/'))?,
            &piece[word.len()..]
        ))
    };
    let pieces = sources.split_inclusive(char::is_whitespace);
    pieces
        .map(|piece| replace(piece).unwrap_or(piece.to_owned()))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_debian_s_own_archives_are_replaced() {
        let mirrors = [("debian".to_owned(), "http://m.test/d/".to_owned())].into();
        let others =
            "URIs: http://a.test/debian-security\ndeb https://b.test/linux/debian trixie x\n";
        assert_eq!(
            super::with_debian_mirrors(
                &format!("deb http://a.test/debian/ trixie main\n{others}"),
                &mirrors
            ),
            format!("deb http://m.test/d/ trixie main\n{others}")
        );
    }
}
