//! Applies the user's git identity, and the config's `instructions_file` and `setup`.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use super::{command, home_dir, read_start_input};
use crate::protocol::agents::{Launch, USER_SETTINGS_FILE, UserSettings};
use crate::util::{files, text};

/// Holds the `setup` that has finished. It is not in the home, because it must last exactly as long
/// as what that command installed.
const SETUP_DONE: &str = "/.lever-setup";
const SETUP_LOG: &str = ".lever-setup.log";
/// Marks `~/.claude/CLAUDE.md` as Lever's, so that it goes when `instructions_file` is removed.
const INSTRUCTIONS_MARKER: &str = ".claude/.lever-instructions";

pub fn read() -> UserSettings {
    let text = read_start_input(USER_SETTINGS_FILE).unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
}

pub fn write_files(launch: &Launch) -> Result<()> {
    let home = home_dir()?;
    // Git prefers `~/.gitconfig` to this file, so the agent's own settings win.
    if let Some((name, email)) = read().git_identity {
        let quoted = |value: &str| {
            text::one_line(value)
                .replace('\\', r"\\")
                .replace('"', "\\\"")
        };
        let config = format!(
            "[user]\n\tname = \"{}\"\n\temail = \"{}\"\n",
            quoted(&name),
            quoted(&email)
        );
        write(&home.join(".config/git/config"), &config)?;
        // Without this file, `git config --global` would write to the one above.
        File::options()
            .append(true)
            .create(true)
            .open(home.join(".gitconfig"))?;
    }
    let (instructions, marker) = (
        home.join(".claude/CLAUDE.md"),
        home.join(INSTRUCTIONS_MARKER),
    );
    if let Some(text) = &launch.instructions {
        write(&marker, "")?;
        write(&instructions, text)?;
    } else if fs::remove_file(marker).is_ok() {
        let _ = fs::remove_file(instructions);
    }
    Ok(())
}

pub async fn run_setup(launch: &Launch) -> Result<()> {
    let is_done =
        |setup: &&String| fs::read_to_string(SETUP_DONE).is_ok_and(|done| done == **setup);
    let Some(setup) = launch.setup.as_ref().filter(|setup| !is_done(setup)) else {
        return Ok(());
    };
    let path = home_dir()?.join(SETUP_LOG);
    let log = File::create(&path).context("cannot create the log of `setup`")?;
    let mut shell = command(launch, &["/bin/sh", "-ec", setup].map(str::to_owned));
    shell
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    let status = tokio::process::Command::from(shell).status().await?;
    let last_lines = || {
        text::tail(
            &String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()),
            5,
        )
    };
    ensure!(
        status.success(),
        "`setup` failed ({status}); correct it in the config. It printed:\n{}",
        last_lines()
    );
    write(SETUP_DONE.as_ref(), setup)
}

fn write(path: &Path, text: &str) -> Result<()> {
    path.parent().into_iter().try_for_each(fs::create_dir_all)?;
    files::write_synced(path, text.as_bytes())
}
