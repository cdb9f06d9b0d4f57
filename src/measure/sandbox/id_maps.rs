//! Lets rootless containers use the user's subordinate ids inside the lab.
//!
//! An ordinary user's lab is a user namespace, in which the setuid programs `newuidmap` and
//! `newgidmap` have no power. So the lab gets all of the user's ids, and replacements for those two
//! programs ask Lever to write the map.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, getegid, geteuid};

use crate::host::programs;
use crate::util::process::STALL_LIMIT;
use crate::util::{files, text};

/// Each program, the file that it writes in `/proc/PID`, and the file that lists the user's ids.
const KINDS: [(&str, &str, &str); 2] = [
    ("newuidmap", "uid_map", "/etc/subuid"),
    ("newgidmap", "gid_map", "/etc/subgid"),
];

/// Maps each of the user's ids to itself. It must run outside the user namespace of `pid`.
pub fn map_subordinate_ids(pid: u32) -> Result<()> {
    let uid = geteuid();
    let owners = [
        Some(uid.to_string()),
        User::from_uid(uid)?.map(|user| user.name),
    ];
    for ((program, _, list), own) in KINDS.into_iter().zip([uid.as_raw(), getegid().as_raw()]) {
        let mut command =
            programs::command(program).args([pid, own, own, 1].map(|n| n.to_string()));
        for line in fs::read_to_string(list)?.lines() {
            if let [owner, first, count] = Vec::from_iter(line.trim().split(':'))[..]
                && owners.contains(&Some(owner.to_owned()))
            {
                command = command.args([first, first, count]);
            }
        }
        command.run(STALL_LIMIT)?;
    }
    Ok(())
}

/// Writes the two replacements into `dir`, and answers them until Lever ends.
pub fn serve(dir: &Path) -> Result<()> {
    files::private_dir(dir)?;
    let socket = dir.join("socket");
    let listener = UnixListener::bind(&socket).context("cannot listen for newuidmap")?;
    let lever = programs::current_exe()?;
    for (program, map, _) in KINDS {
        let [lever, socket] = [&lever, &socket].map(|path| path.to_string_lossy());
        let command = text::shell_words([&lever, "lab", "map-ids", &socket, map]);
        fs::write(
            dir.join(program),
            format!("#!/bin/sh\nexec {command} \"$@\"\n"),
        )?;
        fs::set_permissions(dir.join(program), PermissionsExt::from_mode(0o755))?;
    }
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            if let Err(error) = write_map(&stream) {
                let _ = write!(stream, "{error:#}");
            }
        }
    });
    Ok(())
}

/// The kernel accepts only ids that the lab has, and only for a namespace that was made in the lab.
fn write_map(request: &UnixStream) -> Result<()> {
    let (map, numbers): (String, Vec<u32>) = serde_json::from_reader(request)?;
    ensure!(
        KINDS.iter().any(|(_, known, _)| *known == map),
        "unknown map"
    );
    let (pid, ranges) = numbers.split_first().context("no process is named")?;
    let line = |range: &[u32]| Vec::from_iter(range.iter().map(u32::to_string)).join(" ") + "\n";
    let path = PathBuf::from(format!("/proc/{pid}/{map}"));
    Ok(fs::write(
        path,
        String::from_iter(ranges.chunks(3).map(line)),
    )?)
}

/// Does the work of a replacement. `numbers` are the arguments of `newuidmap`.
pub fn request(socket: &Path, map: &str, numbers: &[u32]) -> Result<()> {
    let stream = UnixStream::connect(socket)?;
    serde_json::to_writer(&stream, &(map, numbers))?;
    stream.shutdown(std::net::Shutdown::Write)?;
    let error = io::read_to_string(&stream)?;
    ensure!(error.is_empty(), "cannot write {map}: {error}");
    Ok(())
}
