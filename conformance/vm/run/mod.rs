//! Tests `lever run` and the private copy, as an ordinary user with a home of their own.

mod kills;
mod settings;
mod story;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use crate::support::{LIMIT, Workdir};

/// Makes a repository in `$1`, with `$2` directories of 100 files.
const REPOSITORY: &str = r#"git init -q -b main "$1"; cd "$1"; echo node_modules >.gitignore
for dir in $(seq "$2"); do mkdir -p "src/$dir"; for file in $(seq 100); do echo "$dir $file" >"src/$dir/$file.js"; done; done
git add .; git -c gc.auto=0 commit -qm first"#;

/// If the tests run as root, this is `lever-test`. Dropping it destroys the user's jails.
pub struct User(pub Workdir);

impl User {
    pub fn new() -> Self {
        let programs = Path::new(env!("CARGO_BIN_EXE_lever")).parent().unwrap();
        let mut prepare = assert_cmd::Command::new("sh");
        prepare
            .args(["-ec", include_str!("home.sh"), "sh"])
            .arg(programs);
        let home = prepare
            .timeout(LIMIT)
            .assert()
            .success()
            .get_output()
            .stdout
            .clone();
        let home = PathBuf::from(String::from_utf8(home).unwrap().trim());
        let (user, is_root) = (Self(Workdir::new()), nix::unistd::geteuid().is_root());
        std::os::unix::fs::symlink(&home, user.0.path("home")).unwrap();

        let cache = home.parent().unwrap().display();
        let switch = "setpriv --reuid lever-test --regid lever-test --init-groups";
        let (switch, home) = (if is_root { switch } else { "" }, home.display());
        let wrapper = format!(
            "#!/bin/sh\nexec {switch} env -i HOME={home} PATH={home}/bin:/usr/bin:/usr/sbin:/bin TERM=\"$TERM\" \
             XDG_CACHE_HOME={cache} TZ=Asia/Tokyo \"$@\"\n"
        );
        fs::write(user.0.path("as-user"), wrapper).unwrap();
        for name in ["as-user", ""] {
            fs::set_permissions(user.0.path(name), PermissionsExt::from_mode(0o755)).unwrap();
        }
        user.sh("", "git config --global user.name 'Test User'; git config --global user.email test@localhost");
        user
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path("home").join(name)
    }

    pub fn make_repository(&self, name: &str, hundreds: u32) {
        self.sh("", &format!("set -- {name} {hundreds}; {REPOSITORY}"));
    }

    /// `dir` is relative to the user's home.
    pub fn command(&self, dir: &str, script: &str) -> Command {
        let mut command = Command::new(self.0.path("as-user"));
        command
            .args(["sh", "-ec", script])
            .current_dir(self.path(dir));
        command
    }

    /// Returns what the script printed on stdout.
    #[track_caller]
    pub fn sh(&self, dir: &str, script: &str) -> String {
        String::from_utf8(self.output(dir, script, 0).stdout)
            .unwrap()
            .trim_end()
            .to_owned()
    }

    /// Returns what the script printed on stderr.
    #[track_caller]
    pub fn says(&self, dir: &str, script: &str, code: i32) -> String {
        String::from_utf8(self.output(dir, script, code).stderr).unwrap()
    }

    /// Runs a script in the manager's container.
    #[track_caller]
    pub fn in_jail(&self, dir: &str, script: &str) -> String {
        self.sh(
            dir,
            &format!("lever run -- sh -e <<'SCRIPT'\n{script}\nSCRIPT"),
        )
    }

    #[track_caller]
    fn output(&self, dir: &str, script: &str, code: i32) -> Output {
        let started = std::time::Instant::now();
        let mut command = assert_cmd::Command::from_std(self.command(dir, script));
        let output = command
            .timeout(LIMIT)
            .assert()
            .code(code)
            .get_output()
            .clone();
        println!("{:.1?}: {script}", started.elapsed());
        output
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let destroy = r#"for jail in ~/.local/state/lever/jails/*; do lever destroy --force "$jail" || true; done"#;
        let _ = self.command("", destroy).output();
        let _ = self.0.path("home").read_link().and_then(fs::remove_dir_all);
    }
}
