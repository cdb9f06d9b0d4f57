//! Builds the command that runs a program in the sandbox, with a scratch home and fake secrets.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::lab::Lab;
use super::scratch::Workspace;
use crate::host::programs;
use crate::util::exit::BadInput;
use crate::util::process::Cmd;
use crate::util::{dirs, text};

/// The variables by which a sandbox finds its daemon or its machines.
const PASSED: [&str; 6] = [
    "USER",
    "LOGNAME",
    "XDG_RUNTIME_DIR",
    "DOCKER_HOST",
    "CONTAINER_HOST",
    "LIMA_HOME",
];
/// These stay the user's own, so that the sandbox has its images and settings.
const REAL_DIRS: [(&str, &str); 3] = [
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_CACHE_HOME", ".cache"),
];
const VERSION_WAIT: Duration = Duration::from_secs(10);

/// The default is no sandbox.
#[derive(Default)]
pub struct Prefix {
    program: Option<PathBuf>,
    arguments: Vec<String>,
}

impl Prefix {
    /// Finds the program now, because the command will run in another directory.
    pub fn new(words: &[String]) -> Result<Self> {
        let Some((name, arguments)) = words.split_first() else {
            return Ok(Self::default());
        };
        let program = if name.contains('/') {
            Some(std::path::absolute(name)?).filter(|path| programs::is_executable(path))
        } else {
            programs::find(name)
        };
        let missing = || {
            format!(
                "`{}` is not a program that can be run; install it, or correct the words after --",
                text::one_line(name)
            )
        };
        Ok(Self {
            program: Some(program.ok_or_else(|| BadInput::new(missing()))?),
            arguments: arguments.to_vec(),
        })
    }

    /// `command` starts with a path in the project.
    pub fn before(&self, command: &[String], lab: &Lab, workspace: &Workspace) -> Result<Cmd> {
        let Some(program) = &self.program else {
            let direct = in_scratch(&workspace.project.join(&command[0]), lab, workspace)?;
            return Ok(direct.args(&command[1..]));
        };
        let expand = |word: &String| {
            word.replace("{project}", &workspace.project.to_string_lossy())
                .replace("{home}", &workspace.home.to_string_lossy())
        };
        let prefix = in_scratch(program, lab, workspace)?.args(self.arguments.iter().map(expand));
        Ok(prefix.args(command))
    }

    /// The first word with a version number in what `PROGRAM --version` prints.
    pub fn version(&self, lab: &Lab, workspace: &Workspace, timeout: Duration) -> Option<String> {
        let command = in_scratch(self.program.as_ref()?, lab, workspace).ok()?;
        let printed = command
            .arg("--version")
            .run(timeout.min(VERSION_WAIT))
            .ok()?;
        let mut words = printed
            .split([' ', '\n', ','])
            .map(|word| word.trim_start_matches('v'));
        let found =
            words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.'));
        found.map(|word| text::clip(word, 40))
    }
}

fn in_scratch(program: &Path, lab: &Lab, workspace: &Workspace) -> Result<Cmd> {
    let mut path = OsString::new();
    if let Some(first) = lab
        .sealed
        .as_ref()
        .and_then(|sealed| sealed.programs.as_ref())
    {
        path.extend([first.as_os_str(), ":".as_ref()]);
    }
    path.push(programs::search_path());
    let mut command = Cmd::new(program, &path).pass_env(&PASSED);
    for (variable, under_home) in REAL_DIRS {
        command = command.env(variable, dirs::base_dir(variable, under_home)?);
    }
    Ok(command.env("HOME", &workspace.home).dir(&workspace.project))
}
