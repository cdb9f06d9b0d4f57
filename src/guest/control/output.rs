//! Reads the output that an agent's console has saved in its home.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::Result;

use super::run_user::RunUser;
use crate::guest::container::boot::screen;
use crate::protocol::agents::OUTPUT_FILES;
use crate::protocol::control::{GuestText, ReadOutput};

const MAX_FILE_BYTES: u64 = 1 << 20;

pub fn read(user: &RunUser, request: &ReadOutput) -> Result<Vec<GuestText>> {
    let home = user.agents_dir().join(&request.agent).join("home");
    let mut output = Vec::new();
    for name in OUTPUT_FILES {
        // The agent can put a symlink or a FIFO here.
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        if let Ok(file) = File::options()
            .read(true)
            .custom_flags(flags)
            .open(home.join(name))
        {
            let _ = file.take(MAX_FILE_BYTES).read_to_end(&mut output);
        }
    }
    let output = screen::readable(&output).replace('\t', "    ");
    let lines = Vec::from_iter(
        output
            .lines()
            .map(str::trim_end)
            .filter(|line| !line.is_empty()),
    );
    let last = &lines[lines.len().saturating_sub(request.lines)..];
    Ok(last.iter().copied().map(GuestText::from).collect())
}
