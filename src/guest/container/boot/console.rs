//! The agent's pseudo-terminal, which keeps running while viewers attach and detach.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::output_log::OutputLog;
use super::screen;
use crate::util::process::check;

/// The kind of frame that carries typed keys.
///
/// A viewer sends frames: one byte for the kind, one for the length, and then the data. The viewer
/// receives the agent's output without framing.
pub const KEYS: u8 = 0;
/// The kind of frame that carries the terminal's rows and columns, as two big-endian `u16`s.
pub const SIZE: u8 = 1;

const SCROLLBACK_BYTES: usize = 64 << 10;
/// A viewer that reads nothing for this long is disconnected, so that it cannot block the agent's
/// output.
const VIEWER_WRITE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Console {
    master: Arc<File>,
    output: Arc<Mutex<Output>>,
}

#[derive(Default)]
struct Output {
    recent: VecDeque<u8>,
    viewer: Option<UnixStream>,
    modes: screen::Modes,
}

/// The console's socket. An abstract socket is visible in only one network namespace, so each agent
/// has its own.
pub fn address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name("lever-console")
}

impl Console {
    pub fn open() -> io::Result<Self> {
        let master = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NOCTTY)
            .open("/dev/ptmx")?;
        // SAFETY: `master` owns an open file descriptor.
        check(unsafe { libc::unlockpt(master.as_raw_fd()) })?;
        let console = Self {
            master: Arc::new(master),
            output: Arc::default(),
        };
        console.resize(24, 80);
        let (listener, accepting) = (UnixListener::bind_addr(&address()?)?, console.clone());
        thread::spawn(move || {
            for viewer in listener.incoming().flatten() {
                let console = accepting.clone();
                thread::spawn(move || console.serve(viewer));
            }
        });
        let (terminal, reading) = (console.open_terminal()?, console.clone());
        thread::spawn(move || {
            // Keep the terminal open. Otherwise reading would end if the command closed and
            // reopened its terminal.
            let _terminal = terminal;
            let (mut bytes, mut log) = ([0; 8192], OutputLog::default());
            while let Ok(count @ 1..) = (&*reading.master).read(&mut bytes) {
                reading.output().add(&bytes[..count]);
                log.append(&bytes[..count]);
            }
        });
        Ok(console)
    }

    /// Runs a command as the leader of a session on this terminal.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let terminal = self.open_terminal()?;
        command
            .stdin(terminal.try_clone()?)
            .stdout(terminal.try_clone()?)
            .stderr(terminal.try_clone()?);
        // SAFETY: the closure makes only async-signal-safe system calls.
        unsafe {
            command.pre_exec(|| {
                check(libc::setsid()).and_then(|()| check(libc::ioctl(0, libc::TIOCSCTTY, 0)))
            })
        };
        command.spawn()
    }

    fn open_terminal(&self) -> io::Result<OwnedFd> {
        let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
        // SAFETY: TIOCGPTPEER takes only flags, and returns a new descriptor that nothing else
        // owns.
        unsafe {
            let descriptor = libc::ioctl(self.master.as_raw_fd(), libc::TIOCGPTPEER, flags);
            check(descriptor)?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    pub fn has_viewer(&self) -> bool {
        self.output().viewer.is_some()
    }

    pub fn type_in(&self, keys: &[u8]) -> io::Result<()> {
        (&*self.master).write_all(keys)
    }

    /// Whether the command has enabled bracketed paste, which Claude Code does once its prompt is
    /// ready.
    pub fn has_bracketed_paste(&self) -> bool {
        self.output().modes.has_bracketed_paste()
    }

    /// Disconnects the viewer with the message `why`, and returns the log tail as plain text.
    pub fn close(&self, why: &str) -> String {
        // Let the reader thread collect the last output.
        thread::sleep(Duration::from_millis(200));
        let mut ended = std::mem::take(&mut *self.output());
        ended.disconnect_viewer(why);
        crate::util::text::tail(&screen::plain(ended.recent.make_contiguous()), 20)
    }

    fn serve(&self, mut viewer: UnixStream) -> io::Result<()> {
        viewer.set_write_timeout(Some(VIEWER_WRITE_TIMEOUT))?;
        {
            let mut output = self.output();
            output.disconnect_viewer("attached from another terminal");
            viewer.write_all(output.modes.sequences().as_bytes())?;
            viewer.write_all(&screen::without_queries(output.recent.make_contiguous()))?;
            output.viewer = Some(viewer.try_clone()?);
        }
        let (mut head, mut bytes) = ([0; 2], [0; 255]);
        loop {
            viewer.read_exact(&mut head)?;
            let frame = &mut bytes[..head[1].into()];
            viewer.read_exact(frame)?;
            match (head[0], &*frame) {
                (SIZE, &[a, b, c, d]) => {
                    self.resize(u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]))
                }
                (KEYS, keys) => self.type_in(keys)?,
                _ => return Ok(()),
            }
        }
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        let size = libc::winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        // SAFETY: TIOCSWINSZ only reads the `winsize`, which outlives the call.
        unsafe { libc::ioctl(self.master.as_raw_fd(), libc::TIOCSWINSZ, &size) };
    }

    fn output(&self) -> MutexGuard<'_, Output> {
        self.output.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Output {
    fn add(&mut self, bytes: &[u8]) {
        self.modes.note(bytes);
        self.recent.extend(bytes);
        self.recent
            .drain(..self.recent.len().saturating_sub(SCROLLBACK_BYTES));
        if let Some(viewer) = self
            .viewer
            .take_if(|viewer| viewer.write_all(bytes).is_err())
        {
            let _ = viewer.shutdown(Shutdown::Both);
        }
    }

    fn disconnect_viewer(&mut self, why: &str) {
        if let Some(mut viewer) = self.viewer.take() {
            let _ = viewer.write_all(screen::detach_sequence(why).as_bytes());
            let _ = viewer.shutdown(Shutdown::Both);
        }
    }
}
