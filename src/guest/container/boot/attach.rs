//! `lever-agent attach`: connects the user's terminal to the agent's console.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::SIGWINCH;
use signal_hook::iterator::Signals;

use super::console::{KEYS, SIZE};
use super::{console, screen};
use crate::util::process::check;

/// The detach key, Ctrl-\, as a plain byte and in the two extended keyboard protocols.
const DETACH: [&[u8]; 3] = [b"\x1c", b"\x1b[92;5u", b"\x1b[27;5;92~"];

enum Event {
    Output(Vec<u8>),
    Detached,
    Disconnected,
}

/// Keeps the user's terminal in raw mode, and restores the saved settings when dropped.
struct RawMode(libc::termios);

pub fn attach() -> Result<()> {
    let stream = UnixStream::connect_addr(&console::address()?)
        .context("no agent runs in this container")?;
    let _raw = RawMode::enter().context("attaching needs a terminal")?;
    let (sender, events) = mpsc::sync_channel(16);
    let (mut sizes, mut keys, mut resizes) = (
        stream.try_clone()?,
        stream.try_clone()?,
        Signals::new([SIGWINCH])?,
    );
    thread::spawn(move || {
        // A program redraws its screen only when the size changes, so first send a width that is
        // one column less.
        send_size(&mut sizes, 1)?;
        thread::sleep(Duration::from_millis(300));
        send_size(&mut sizes, 0)?;
        resizes.forever().try_for_each(|_| send_size(&mut sizes, 0))
    });
    let key_events = sender.clone();
    thread::spawn(move || {
        let _ = send_keys(&mut keys);
        key_events.send(Event::Detached)
    });
    thread::spawn(move || {
        let mut bytes = [0; 8192];
        while let Ok(count @ 1..) = (&stream).read(&mut bytes) {
            sender.send(Event::Output(bytes[..count].to_vec()))?;
        }
        sender.send(Event::Disconnected)
    });
    let show = |bytes: &[u8]| {
        io::stdout()
            .write_all(bytes)
            .and_then(|()| io::stdout().flush())
    };
    loop {
        match events.recv()? {
            Event::Output(bytes) => show(&bytes)?,
            Event::Disconnected => return Ok(()),
            Event::Detached => {
                return Ok(show(
                    screen::detach_sequence(
                        "detached; the agent goes on, and `lever attach` returns",
                    )
                    .as_bytes(),
                )?);
            }
        }
    }
}

fn send_keys(stream: &mut UnixStream) -> io::Result<()> {
    let mut bytes = [0; 255];
    loop {
        let count = io::stdin().read(&mut bytes)?;
        let typed = &bytes[..count];
        let detach = (0..count).find(|&at| DETACH.iter().any(|key| typed[at..].starts_with(key)));
        send(stream, KEYS, &typed[..detach.unwrap_or(count)])?;
        if count == 0 || detach.is_some() {
            return Ok(());
        }
    }
}

fn send_size(stream: &mut UnixStream, less: u16) -> io::Result<()> {
    let Some((width, height)) = terminal_size::terminal_size() else {
        return Ok(());
    };
    send(
        stream,
        SIZE,
        &[height.0.to_be_bytes(), (width.0 - less).to_be_bytes()].concat(),
    )
}

fn send(stream: &mut UnixStream, kind: u8, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(&[&[kind, bytes.len() as u8], bytes].concat())
}

impl RawMode {
    fn enter() -> io::Result<Self> {
        // SAFETY: all zeroes is a valid `termios`, and each call gets a pointer to a live
        // `termios`.
        unsafe {
            let mut before = std::mem::zeroed();
            check(libc::tcgetattr(0, &mut before))?;
            let mut raw = before;
            libc::cfmakeraw(&mut raw);
            check(libc::tcsetattr(0, libc::TCSANOW, &raw)).map(|()| Self(before))
        }
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // SAFETY: `tcsetattr` only reads the `termios` that `self` owns.
        unsafe { libc::tcsetattr(0, libc::TCSANOW, &self.0) };
    }
}
