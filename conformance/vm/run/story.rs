//! A day with `lever run`: start, work, serve a page, stop, start again, and take the work.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use super::User;
use crate::agents::claude::{KEY, Model};
use crate::agents::terminal::Terminal;
use crate::network::serve_mirrors;
use crate::seal;
use crate::support::{assert_has, eventually};

const FIRST_SCREEN: [&str; 3] = [
    "a private copy of",
    "hidden .env",
    "only the model API, npm, pypi, debian",
];
const FINGERPRINT: &str = "find . -type f | sort | xargs cat | sha256sum; find . | wc -l";

#[test]
#[ignore = "needs the ready image; run `make test-run`"]
fn with_a_shell_agent() {
    if !seal::enter() {
        return;
    }
    let user = &User::new();
    let (_mirrors, payload) = serve_mirrors(&user.0);
    let start = || {
        assert_has(
            &user.says("shop/src/1", "lever run --accel tcg -- test -e 1.js", 0),
            &FIRST_SCREEN,
        );
    };
    let work = || {
        assert!(
            user.sh("shop", "lever run -- sh task.sh")
                .ends_with("the task is 42")
        )
    };
    tell_the_story(user, &payload, &start, &work, &|| {});
}

#[test]
#[ignore = "needs the ready image, and runs Claude Code under emulation; run `make test-run-all`"]
fn with_claude_code() {
    if !seal::enter() {
        return;
    }
    let user = &User::new();
    let (_mirrors, payload) = serve_mirrors(&user.0);
    let _model = Model::start(&user.0);
    let terminal = Terminal::open(&user.0);
    let run =
        |options: &str| terminal.enter(&format!("clear; lever run {options}; echo \"exit $?\""));
    let start = || {
        terminal.enter(r#"here=$PWD; cd home/shop; exec "$here/as-user" sh"#);
        let point_at_model = r"sed -i 's,#llm_upstream.*,llm_upstream: http://127.0.0.1:3300,'";
        user.sh(
            "shop",
            &format!("EDITOR=\"{point_at_model}\" lever config edit"),
        );
        run("--accel tcg");
        terminal.wait_for("API key:");
        terminal.enter(KEY);
        terminal.wait_for("key       stays on this host");
        terminal.wait_for("bypass permissions");
    };
    let work = || {
        terminal.enter("Please run task.sh");
        terminal.wait_for("It printed: the task is 42");
        terminal.detach();
        assert_has(
            &user.sh("shop", "lever audit"),
            &["manager usage claude-", "(1 in, 1 out)"],
        );
        assert_has(&user.sh("shop", "lever logs"), &["the task is 42"]);
    };
    let resume = || {
        run("");
        terminal.wait_for("It printed: the task is 42");
        terminal.enter("/exit");
        terminal.wait_for("exit 0");
        run("");
        terminal.wait_for("It printed: the task is 42");
        terminal.detach();
    };
    tell_the_story(user, &payload, &start, &work, &resume);
    assert!(
        !fs::read_to_string(user.0.path("model.log"))
            .unwrap()
            .contains("wrong credentials")
    );
}

/// `payload` is the hash of the file in the mirror's package.
fn tell_the_story(
    user: &User,
    payload: &str,
    start: &dyn Fn(),
    work: &dyn Fn(),
    resume: &dyn Fn(),
) {
    let trap = user.path("trap");
    let task = include_str!("task.sh").replace("TRAP", trap.to_str().unwrap());
    user.make_repository("shop", 100);
    let files = "echo DB=marked-as-secret >.env; echo 'echo marked-as-hook' >.git/hooks/pre-commit; echo marked-as-visible >notes";
    user.sh(
        "shop",
        &format!("{files}; cat >task.sh <<'TASK'\n{task}TASK"),
    );
    let before = user.sh("shop", FINGERPRINT);

    start();
    assert_has(&user.sh("", "lever ls"), &["shop running qemu copy"]);
    assert_eq!(
        user.sh(
            "shop",
            "echo in | lever run -- sh -c 'cat; date +%Z; exit 7' || echo $?"
        ),
        "in\nJST\n7"
    );
    user.sh("shop/src", "lever egress allow shop.example:80");
    work();
    assert!(open_page(user).ends_with("\r\n\r\na page from the jail\n"));
    let search = "{ find /var/lib/lever /home /root /tmp -type f -size -100k -print0 | xargs -0 cat; \
                  git --git-dir /lever/.git cat-file --batch-all-objects --batch; } | grep -aoE 'marked-a[s]-(secret|hook|visible)' | sort -u";
    assert_eq!(
        user.sh(
            "shop",
            &format!("lever exec --root -- sh <<'END'\n{search}\nEND")
        ),
        "marked-as-visible"
    );
    assert_has(
        &user.says("shop", "lever verify || [ $? = 3 ]", 0),
        &[
            "pass live-shares",
            "pass live-agents",
            "pass live-vm-confined",
        ],
    );

    user.sh("shop", "lever stop");
    resume();
    let installed = user.in_jail(
        "shop",
        "sha256sum </usr/local/lib/node_modules/shop/payload",
    );
    assert_eq!(installed, format!("{payload}  -"));
    assert_has(&user.says("shop", "lever destroy", 1), &["not pulled"]);
    assert_has(
        &user.sh("shop", "lever diff"),
        &["+exports.add", "+a page from the jail"],
    );
    assert_eq!(user.sh("shop", FINGERPRINT), before);

    assert_has(
        &user.says("shop", "lever pull", 0),
        &[".envrc: a shell runs it", "the nested repository nested"],
    );
    assert_eq!(
        user.sh(
            "shop",
            "git log -2 --format='%an: %s' lever/shop; git status --short"
        ),
        "Lever: Uncommitted work from the jail\nTest User: Add add\n?? .env\n?? notes\n?? task.sh"
    );
    user.sh("shop", "rm notes task.sh; git merge -q lever/shop; git status; git switch -qc next; test -e add.js");
    assert!(!trap.exists());
    user.sh("shop", "./.envrc");
    assert!(trap.exists(), "the trap works");

    assert_has(
        &user.says("shop", "lever destroy", 1),
        &["the nested repository nested"],
    );
    let fresh =
        "lever run --fresh -- sh -ec 'test ! -e /usr/local/lib/node_modules/shop; rm -r nested'";
    user.sh("shop", &format!("{fresh}; lever destroy"));
}

/// Also checks that the port is open only while `lever forward` runs.
fn open_page(user: &User) -> String {
    assert!(TcpStream::connect("127.0.0.1:8000").is_err());
    let mut forward = user
        .command("shop", "exec lever forward 8000")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let url = BufReader::new(forward.stdout.take().unwrap())
        .lines()
        .next();
    assert_eq!(url.unwrap().unwrap(), "http://127.0.0.1:8000");
    assert!(TcpStream::connect("127.0.0.2:8000").is_err());
    let mut page = String::new();
    eventually("the page is served", || {
        let mut stream = TcpStream::connect("127.0.0.1:8000").unwrap();
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        stream
            .read_to_string(&mut page)
            .is_ok_and(|count| count > 0)
    });
    forward.kill().unwrap();
    forward.wait().unwrap();
    assert!(TcpStream::connect("127.0.0.1:8000").is_err());
    page
}
