//! The host's end of the control protocol. Each request is one run of the root helper in the guest.
//!
//! The helper is this build's `lever-agent`. Its path in the guest holds its SHA-256, so a request
//! never reaches the helper of another build. If the helper is missing, the request installs it.

use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Instance, agent_build, setup};
use crate::config::BackendKind;
use crate::protocol::control::{Call, ROOT_PATH, Request, parse_reply};
use crate::util::process::{Cmd, Output};
use crate::util::text::shell_words;
use crate::util::{crypto, progress};

const CALL_LIMIT: Duration = Duration::from_secs(600);
/// The exit code of a call that did not find the helper.
const HELPER_MISSING: i32 = 97;

/// The Linux build of `lever-agent`.
pub struct GuestProgram {
    pub bytes: Vec<u8>,
    pub sha256: String,
}

static OPENED: OnceLock<File> = OnceLock::new();

impl GuestProgram {
    /// Opens the program now, if this host has it. A broker outlives an upgrade of Lever, and must
    /// go on using the `lever-agent` of its own build.
    pub fn keep_open(backend: BackendKind) {
        if let Ok(Some(path)) = agent_build::find(backend)
            && let Ok(file) = File::open(path)
        {
            OPENED.get_or_init(|| file);
        }
    }

    /// Builds the program first if this host has none. That needs a network.
    pub fn get(backend: BackendKind) -> Result<&'static Self> {
        static PROGRAM: OnceLock<GuestProgram> = OnceLock::new();
        if let Some(program) = PROGRAM.get() {
            return Ok(program);
        }
        let file = match OPENED.get() {
            Some(file) => file.try_clone()?,
            None => File::open(agent_build::ensure(backend)?).context("cannot open lever-agent")?,
        };
        // Read by offset, because two of the broker's threads can share the open file.
        let mut bytes = vec![0; file.metadata()?.len().try_into()?];
        file.read_exact_at(&mut bytes, 0)
            .context("cannot read lever-agent")?;
        let sha256 = crypto::digest(&bytes);
        Ok(PROGRAM.get_or_init(|| Self { bytes, sha256 }))
    }

    /// Where the helper is installed in the guest.
    pub fn helper_path(&self) -> String {
        format!("/opt/lever/control/{}", self.sha256)
    }
}

impl Instance {
    pub fn ask<C: Call>(&self, request: C) -> Result<C::Reply> {
        self.ask_after("", request, CALL_LIMIT)
    }

    /// For a request that may take longer than usual.
    pub fn ask_within<C: Call>(&self, request: C, limit: Duration) -> Result<C::Reply> {
        self.ask_after("", request, limit)
    }

    /// Runs a root script and then the request, in one guest call. The script must not use stdin or stdout.
    pub(super) fn ask_after<C: Call>(
        &self,
        script: &str,
        request: C,
        limit: Duration,
    ) -> Result<C::Reply> {
        // A request may hold secrets, so it goes on stdin and not in a command line.
        let line = encode(request)? + "\n";
        let output = self.run_helper(script, &["control"], limit, |call| {
            Ok(call.input(line.as_str()))
        })?;
        read_reply(&output)
    }

    /// For a request that reads `input` from the helper's stdin. The request must hold no secret.
    pub fn ask_with_input<C: Call>(
        &self,
        request: C,
        input: &File,
        limit: Duration,
    ) -> Result<C::Reply> {
        let output = self.run_helper("", &["control", &encode(request)?], limit, |call| {
            let mut input = input.try_clone()?;
            input.rewind()?;
            Ok(call.input_file(input))
        })?;
        read_reply(&output)
    }

    /// A command that runs a program as guest root, in `dir`.
    pub fn root_command(&self, dir: &str, argv: &[impl AsRef<str>], terminal: bool) -> Result<Cmd> {
        let script = format!("{} && exec {}", shell_words(["cd", dir]), shell_words(argv));
        self.root_shell(&script, terminal)
    }

    /// A command that runs a script as guest root. Each one counts as a guest call.
    pub fn root_shell(&self, script: &str, terminal: bool) -> Result<Cmd> {
        self.guest_calls.set(self.guest_calls.get() + 1);
        let script = format!("export PATH={ROOT_PATH} LC_ALL=C\n{script}");
        self.backend.root_shell(&script, terminal)
    }

    /// Where the helper is in the guest, once any request has been answered.
    pub fn helper_path(&self) -> Result<String> {
        Ok(GuestProgram::get(self.config.backend)?.helper_path())
    }

    fn install_helper(&self) -> Result<()> {
        let program = GuestProgram::get(self.config.backend)?;
        let install = self.root_shell(&setup::install_helper(&program.helper_path()), false)?;
        let installed = install.input(program.bytes.as_slice()).run(CALL_LIMIT);
        installed.context("cannot install lever-agent in the guest")?;
        Ok(())
    }

    fn run_helper(
        &self,
        before: &str,
        arguments: &[&str],
        limit: Duration,
        with_input: impl Fn(Cmd) -> Result<Cmd>,
    ) -> Result<Output> {
        let helper = self.helper_path()?;
        let arguments = shell_words(arguments);
        let script = format!(
            "[ -x {helper} ] || exit {HELPER_MISSING}\n{before}\nexec {helper} {arguments}"
        );
        let run = || {
            let call = with_input(self.root_shell(&script, false)?)?;
            call.output(limit).context("the guest did not answer")
        };
        let output = run()?;
        if output.code != HELPER_MISSING {
            return Ok(output);
        }
        self.install_helper()?;
        run()
    }
}

fn encode(request: impl Call) -> Result<String> {
    let request: Request = request.into_group().into();
    progress::detail(format_args!("+ in the guest: {}", request.name()));
    Ok(serde_json::to_string(&request)?)
}

/// Some backends exit 0 without running anything. That leaves no reply, so it is an error too.
fn read_reply<T: serde::de::DeserializeOwned>(output: &Output) -> Result<T> {
    ensure!(
        output.code == 0 && !output.stdout.is_empty(),
        "a command in the guest failed (exit code {}): {}",
        output.code,
        output.stderr_tail()
    );
    parse_reply(&output.stdout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_counts_only_if_the_helper_printed_it_and_succeeded() {
        let read = |code, stdout: &str| {
            read_reply::<()>(&Output {
                code,
                stdout: stdout.to_owned(),
                stderr: String::new(),
            })
        };
        assert!(read(0, "{\"Ok\":null}\n").is_ok());
        assert!(read(0, "").is_err());
        assert!(read(137, "{\"Ok\":null}\n").is_err());
    }
}
