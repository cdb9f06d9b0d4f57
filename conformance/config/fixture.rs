//! Builds an instance in a temporary directory, for a test to modify.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::time::Duration;

use assert_cmd::Command;
use serde_json::Value;
use tempfile::TempDir;

pub const SHOP: &str = include_str!("shop.yaml");
pub const KEY: &str = "sk-ant-fake-0123456789";

/// An instance's directory. Its parent serves as `$HOME`.
pub struct Instance {
    home: TempDir,
    pub root: PathBuf,
}

pub fn shop() -> Instance {
    shop_in("shop")
}

pub fn shop_in(dir: &str) -> Instance {
    empty(dir)
        .config(SHOP)
        .dir("workspace/policy")
        .file("prompt.md", "Begin.")
        .file("../key", KEY)
}

pub fn empty(dir: &str) -> Instance {
    let home = tempfile::tempdir().unwrap();
    let root = home.path().canonicalize().unwrap().join(dir);
    Instance { home, root }.dir(".")
}

pub fn snapshot(name: &str, text: &str) {
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path("../../golden/config");
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    settings.bind(|| insta::assert_snapshot!(name, text));
}

impl Instance {
    pub fn config(self, bytes: impl AsRef<[u8]>) -> Self {
        self.file("lever.yaml", bytes)
    }

    /// Replaces the first `old` in the config.
    pub fn edit(self, old: &str, new: &str) -> Self {
        let text = self.read("lever.yaml");
        assert!(text.contains(old), "the config has no {old:?}");
        self.config(text.replacen(old, new, 1))
    }

    /// Writes a private file.
    pub fn file(self, path: &str, bytes: impl AsRef<[u8]>) -> Self {
        fs::create_dir_all(self.root.join(path).parent().unwrap()).unwrap();
        fs::write(self.root.join(path), bytes).unwrap();
        self.mode(path, 0o600)
    }

    pub fn mode(self, path: &str, mode: u32) -> Self {
        fs::set_permissions(self.root.join(path), Permissions::from_mode(mode)).unwrap();
        self
    }

    pub fn dir(self, path: &str) -> Self {
        fs::create_dir_all(self.root.join(path).components().as_path()).unwrap();
        self
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        symlink(target, self.root.join(path)).unwrap();
        self
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        fs::hard_link(self.root.join(target), self.root.join(path)).unwrap();
        self
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.root.join(path)).unwrap()
    }

    pub fn lever(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lever"));
        command
            .env_clear()
            .env("HOME", self.home.path().canonicalize().unwrap());
        command
            .env("XDG_DATA_HOME", self.home.path().join("data"))
            .env("PATH", self.root.join("bin"));
        command
            .current_dir(&self.root)
            .args(arguments)
            .timeout(Duration::from_secs(120));
        command
    }

    /// The effective config, with `~` for the home directory.
    pub fn effective(&self) -> Value {
        let checked = self
            .lever(&["config", "check", "--format", "json"])
            .assert()
            .success();
        serde_json::from_str(&self.portable(&checked.get_output().stdout)).unwrap()
    }

    /// Runs a command that must exit with 2, and returns its stderr with `~` for the home
    /// directory.
    pub fn refusal(&self, arguments: &[&str]) -> String {
        let refused = self.lever(arguments).assert().code(2).stdout("");
        self.portable(&refused.get_output().stderr)
    }

    fn portable(&self, output: &[u8]) -> String {
        let home = self.home.path().canonicalize().unwrap();
        String::from_utf8_lossy(output).replace(home.to_str().unwrap(), "~")
    }
}
