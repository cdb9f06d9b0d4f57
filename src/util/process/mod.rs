//! Runs every subprocess, with an argv, a cleared environment and a timeout.

mod daemon;
mod interrupt;
mod piped_child;
mod session;

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub use daemon::Daemon;
pub use interrupt::{catch_interrupts, interrupted, pause, wait_until};
pub use session::Session;

use crate::util::{progress, text};

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The timeout for a wait that normally ends much sooner. It is long enough that only a fault
/// reaches it, even on a busy host.
pub const STALL_LIMIT: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{program}` is not installed; {fix}")]
    Missing { program: String, fix: &'static str },
    #[error("cannot run `{program}`: {cause}")]
    Io { program: String, cause: io::Error },
    #[error("`{program}` did not finish within {} s", .deadline.as_secs())]
    TimedOut { program: String, deadline: Duration },
    #[error("`{program}` printed more than {} MiB", .limit >> 20)]
    TooMuchOutput { program: String, limit: u64 },
    #[error("`{program}` failed with exit code {code}: {message}")]
    Failed {
        program: String,
        code: i32,
        message: String,
    },
    #[error("interrupted")]
    Interrupted,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Output {
    /// The exit code, or 128 plus the signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Returns the last lines of stderr, where programs usually say what went wrong.
    pub fn stderr_tail(&self) -> String {
        text::tail(&self.stderr, 6)
    }

    fn into_stdout(self, program: String) -> Result<String, Error> {
        match self.code {
            0 => Ok(self.stdout),
            code => Err(Error::Failed {
                program,
                code,
                message: self.stderr_tail(),
            }),
        }
    }
}

/// How [`Cmd::run_attached`] ended.
pub enum AttachedExit {
    Exited(i32),
    /// Lever received this signal, and killed the program.
    Signalled(i32),
}

/// A builder for a subprocess.
pub struct Cmd {
    command: Command,
    input: Vec<u8>,
    input_file: Option<std::fs::File>,
    inherited: Vec<OwnedFd>,
    is_installed: bool,
}

impl Cmd {
    /// Runs a program from the system's directories, or from a path. Code on the host calls
    /// `host::programs::command` instead, which also searches the user's `PATH`.
    pub fn system(program: impl AsRef<OsStr>) -> Self {
        Self::new(program, OsStr::new(SYSTEM_PATH))
    }

    /// `search_path` becomes the program's `PATH`.
    pub fn new(program: impl AsRef<OsStr>, search_path: &OsStr) -> Self {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", search_path)
            .env("LC_ALL", "C");
        Self {
            command,
            input: Vec::new(),
            input_file: None,
            inherited: Vec::new(),
            is_installed: true,
        }
    }

    /// A command that fails with [`Error::Missing`] when it is run.
    pub fn missing(program: &str) -> Self {
        Self {
            is_installed: false,
            ..Self::system(program)
        }
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.command.arg(arg);
        self
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn dir(mut self, dir: &Path) -> Self {
        self.command.current_dir(dir);
        self
    }

    pub fn input(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.input = input.into();
        self
    }

    /// Reads stdin from a file, for input that is too large to hold in memory.
    pub fn input_file(mut self, file: std::fs::File) -> Self {
        self.input_file = Some(file);
        self
    }

    /// Passes an open file descriptor to the program, and returns its number.
    pub fn inherit(&mut self, file: impl Into<OwnedFd>) -> i32 {
        let file = file.into();
        let number = file.as_raw_fd();
        self.inherited.push(file);
        // SAFETY: `fcntl` is async-signal-safe, and `self` keeps the descriptor open.
        unsafe { self.before_exec(move || check(libc::fcntl(number, libc::F_SETFD, 0))) };
        number
    }

    /// The descriptors that [`Self::inherit`] has been given.
    #[cfg(target_os = "linux")]
    pub fn inherited(&self) -> &[OwnedFd] {
        &self.inherited
    }

    /// Runs `work` in the child process, between `fork` and `exec`.
    ///
    /// # Safety
    /// `work` may only make async-signal-safe calls.
    pub unsafe fn before_exec(
        &mut self,
        work: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
    ) {
        // SAFETY: the caller promises that `work` is async-signal-safe.
        unsafe { self.command.pre_exec(work) };
    }

    /// Runs the program to completion, and returns its output whatever its exit code.
    pub fn output(mut self, deadline: Duration) -> Result<Output, Error> {
        let child = self.spawn_piped()?;
        piped_child::run_to_end(child, &self.input, deadline, &self.name())
    }

    /// Runs the program and returns its stdout. A non-zero exit code is an error.
    pub fn run(self, deadline: Duration) -> Result<String, Error> {
        let program = self.name();
        self.output(deadline)?.into_stdout(program)
    }

    /// Like [`Self::run`], for output that is binary or large. More than `limit` bytes is an error.
    pub fn run_into(
        mut self,
        sink: &mut dyn io::Write,
        limit: u64,
        deadline: Duration,
    ) -> Result<(), Error> {
        let (child, program) = (self.spawn_piped()?, self.name());
        let output = piped_child::run_into(child, &self.input, (sink, limit), deadline, &program)?;
        output.into_stdout(program).map(drop)
    }

    /// Starts the program with `socket` as its stdin and stdout. Its stderr is discarded.
    pub fn spawn_on(mut self, socket: OwnedFd) -> Result<Child, Error> {
        let input = socket.try_clone().map_err(|cause| Error::Io {
            program: self.name(),
            cause,
        })?;
        self.command
            .stdin(input)
            .stdout(socket)
            .stderr(Stdio::null());
        self.spawn()
    }

    /// Starts the program in a process group of its own, with no input, and its output in files.
    #[cfg(target_os = "linux")]
    pub fn spawn_into(
        mut self,
        stdout: std::fs::File,
        stderr: std::fs::File,
    ) -> Result<Child, Error> {
        self.command
            .stdin(Stdio::null())
            .stdout(stdout)
            .stderr(stderr)
            .process_group(0);
        self.spawn()
    }

    /// Runs the program in the terminal's foreground process group, where it can ask for a password
    /// and receives Ctrl-C directly. Lever cannot signal a program that has become root, so this is
    /// the only way to interrupt sudo.
    pub fn run_in_foreground(self, deadline: Duration) -> Result<(), Error> {
        progress::without_spinner(|| self.run_on_terminal(deadline))
    }

    fn run_on_terminal(mut self, deadline: Duration) -> Result<(), Error> {
        let (program, started) = (self.name(), Instant::now());
        self.command.stdout(io::stderr());
        let mut child = self.spawn()?;
        while started.elapsed() < deadline {
            let status = child.try_wait().map_err(|cause| Error::Io {
                program: program.clone(),
                cause,
            })?;
            match status.map(exit_code) {
                None => std::thread::sleep(Duration::from_millis(50)),
                Some(_) if interrupted() => return Err(Error::Interrupted),
                Some(0) => return Ok(()),
                Some(code) => {
                    return Err(Error::Failed {
                        program,
                        code,
                        message: "see above".to_owned(),
                    });
                }
            }
        }
        let _ = child.kill();
        Err(Error::TimedOut { program, deadline })
    }

    /// Runs the program with Lever's stdin, stdout and stderr, and no timeout. If Lever receives
    /// SIGINT, SIGTERM or SIGHUP, it kills the program.
    pub fn run_attached(mut self) -> Result<AttachedExit, Error> {
        use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
        let program = self.name();
        let failed = |cause| Error::Io {
            program: program.clone(),
            cause,
        };
        let hangup = (!interrupt::is_under_nohup()).then_some(SIGHUP);
        let watched = [SIGCHLD, SIGINT, SIGTERM].into_iter().chain(hangup);
        let mut signals = signal_hook::iterator::Signals::new(watched).map_err(failed)?;
        let mut child = self.spawn()?;
        loop {
            // Ctrl-C also reaches the program, which may exit first. Check for signals after
            // reading its status, so that the interrupt is still reported.
            let status = child.try_wait().map_err(failed)?;
            let mut arrived = if status.is_some() {
                signals.pending()
            } else {
                signals.wait()
            };
            if let Some(signal) = arrived.find(|&signal| signal != SIGCHLD) {
                let _ = child.kill();
                return child
                    .wait()
                    .map(|_| AttachedExit::Signalled(signal))
                    .map_err(failed);
            }
            if let Some(status) = status {
                return Ok(AttachedExit::Exited(exit_code(status)));
            }
        }
    }

    /// Replaces the Lever process with the program (`exec`). Returns only on failure.
    pub fn exec(mut self) -> Error {
        progress::detail(format_args!("+ {}", self.command_line()));
        Error::Io {
            cause: self.command.exec(),
            program: self.name(),
        }
    }

    fn spawn_piped(&mut self) -> Result<Child, Error> {
        let stdin = self.input_file.take();
        self.command
            .stdin(stdin.map_or_else(Stdio::piped, Stdio::from))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        self.spawn()
    }

    fn spawn(&mut self) -> Result<Child, Error> {
        if interrupted() {
            return Err(Error::Interrupted);
        }
        if !self.is_installed {
            return Err(Error::Missing {
                program: self.name(),
                fix: "install it, outside any tree",
            });
        }
        progress::detail(format_args!("+ {}", self.command_line()));
        self.command.spawn().map_err(|cause| Error::Io {
            program: self.name(),
            cause,
        })
    }

    fn name(&self) -> String {
        let program = self.command.get_program();
        Path::new(program)
            .file_name()
            .unwrap_or(program)
            .to_string_lossy()
            .into_owned()
    }

    fn command_line(&self) -> String {
        let args = self
            .command
            .get_args()
            .map(|arg| text::clip(&text::one_line(&arg.to_string_lossy()), 200));
        std::iter::once(self.name())
            .chain(args)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

/// Converts a system call's return value into a result, using `errno` if it is negative.
pub fn check(returned: impl Into<i64>) -> io::Result<()> {
    if returned.into() < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

fn exit_code(status: ExitStatus) -> i32 {
    status
        .code()
        .unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn sh(script: &str) -> Cmd {
        Cmd::system("sh").args(["-c", script])
    }

    #[test]
    fn the_environment_is_cleared() {
        let listed = Cmd::system("env").run(MINUTE).unwrap();
        let names: Vec<_> = listed
            .lines()
            .map(|line| line.split('=').next().unwrap())
            .collect();
        assert_eq!(names, ["LC_ALL", "PATH"]);
    }

    #[test]
    fn large_input_and_output_do_not_deadlock() {
        assert_eq!(
            Cmd::system("cat")
                .input(vec![b'x'; 3 << 20])
                .run(MINUTE)
                .unwrap()
                .len(),
            3 << 20
        );
    }

    #[test]
    fn a_program_that_times_out_or_prints_too_much_is_killed() {
        assert!(matches!(
            sh("sleep 600").run(Duration::from_millis(50)),
            Err(Error::TimedOut { .. })
        ));
        assert!(matches!(
            Cmd::system("yes").run(MINUTE),
            Err(Error::TooMuchOutput { .. })
        ));
    }

    #[test]
    fn streamed_output_is_binary_and_has_its_own_limit() {
        let stream = |limit| {
            let mut bytes = Vec::new();
            let script = sh("printf '\\377'; head -c 20000000 /dev/zero");
            script.run_into(&mut bytes, limit, MINUTE).map(|()| bytes)
        };
        let bytes = stream(20_000_001).unwrap();
        assert_eq!((bytes[0], bytes.len()), (0xff, 20_000_001));
        assert!(matches!(
            stream(20_000_000),
            Err(Error::TooMuchOutput { .. })
        ));
    }

    #[test]
    fn a_failure_carries_the_exit_code_and_stderr() {
        let error = sh("echo no >&2; exit 7").run(MINUTE).unwrap_err();
        assert_eq!(error.to_string(), "`sh` failed with exit code 7: no");
    }

    #[test]
    fn a_daemon_is_found_while_it_lives_and_not_after() {
        let dir = tempfile::tempdir().unwrap();
        let daemon = Daemon::new(dir.path(), "nap");
        assert!(!daemon.is_running());
        daemon.start(Cmd::system("sleep").arg("60"), true).unwrap();
        assert!(daemon.is_running());
        assert!(daemon.start(Cmd::system("sleep").arg("60"), true).is_err());
        daemon.stop(MINUTE).unwrap();
        assert!(!daemon.is_running());
    }

    #[test]
    fn a_session_answers_line_by_line_and_reports_its_end() {
        let mut session =
            Session::start(sh("read a; echo \"<$a>\"; read b; echo gone >&2")).unwrap();
        assert_eq!(session.ask("x", MINUTE).unwrap(), "<x>");
        assert!(
            session
                .ask("y", MINUTE)
                .unwrap_err()
                .to_string()
                .contains("gone")
        );
    }
}
