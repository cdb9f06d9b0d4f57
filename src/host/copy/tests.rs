//! Both halves of a private copy with real git, and no VM. A directory plays the guest's `/lever`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::{Link, PrivateCopy, Record};
use crate::config::{self, UncheckedConfig};
use crate::protocol::copy::{CopyRequest, Imported};
use crate::util::git::LIMIT;
use crate::util::process::Cmd;

const REPOSITORY: &str = "git init -q -b main; seq 1 20 >a; echo b >b; echo 'built*' >.gitignore
git add .; git commit -qm first";

struct Pair {
    dir: tempfile::TempDir,
    config: UncheckedConfig,
    /// A script that answers in place of `lever-agent`, which is `$AGENT`.
    forged: RefCell<Option<String>>,
}

impl Link for Pair {
    fn command(&self, _: &CopyRequest) -> Result<Cmd> {
        let agent = std::env::current_exe()?.with_file_name("../lever-agent");
        let script = self.forged.borrow().clone();
        let script = script.unwrap_or(r#""$AGENT" copy "$PWD""#.to_owned());
        Ok(self.shell("guest", &script).env("AGENT", agent))
    }
}

impl Pair {
    /// `script` makes the host's repository.
    fn new(script: &str) -> Self {
        let pair = Self::without_copy(script);
        pair.open().send(true).unwrap();
        pair
    }

    fn without_copy(script: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        for name in ["host", "guest"] {
            fs::create_dir(dir.path().join(name)).unwrap();
        }
        let path = dir.path().join("lever.yaml");
        fs::write(
            &path,
            "{name: x, backend: qemu, tree: host, tree_mode: copy}",
        )
        .unwrap();
        let config = config::load_unchecked(Some(&path)).unwrap();
        let pair = Self {
            dir,
            config,
            forged: None.into(),
        };
        pair.host(script);
        pair
    }

    fn shell(&self, side: &str, script: &str) -> Cmd {
        let mut shell = Cmd::system("sh")
            .args(["-ec", script])
            .dir(&self.dir.path().join(side));
        for name in [
            "AUTHOR_NAME",
            "AUTHOR_EMAIL",
            "COMMITTER_NAME",
            "COMMITTER_EMAIL",
        ] {
            shell = shell.env(&format!("GIT_{name}"), side);
        }
        shell
            .env("TMPDIR", self.dir.path())
            .env("GIT_ALLOW_PROTOCOL", "file")
    }

    fn host(&self, script: &str) -> String {
        self.shell("host", script)
            .run(LIMIT)
            .unwrap()
            .trim_end()
            .to_owned()
    }

    fn guest(&self, script: &str) -> String {
        self.shell("guest", script)
            .run(LIMIT)
            .unwrap()
            .trim_end()
            .to_owned()
    }

    fn open(&self) -> PrivateCopy<'_> {
        PrivateCopy::open(&self.config, self).unwrap()
    }

    fn push(&self) -> Imported {
        self.open().send(false).unwrap().swap_remove(0).result
    }

    /// Returns whether a branch was written.
    fn pull(&self) -> Result<bool> {
        let (copy, mut has_pulled) = (self.open(), false);
        for fetched in copy.fetch()? {
            has_pulled |= copy.pull(&fetched)?.is_some();
        }
        Ok(has_pulled)
    }

    fn unpulled(&self) -> Vec<String> {
        let copy = self.open();
        let work = copy.fetch().unwrap().into_iter();
        work.flat_map(|own| {
            own.is_new
                .then(|| "new".to_owned())
                .into_iter()
                .chain(own.left_behind)
        })
        .collect()
    }

    fn diff(&self) -> String {
        self.open()
            .fetch()
            .unwrap()
            .iter()
            .map(|own| own.diff(false).unwrap())
            .collect()
    }

    /// Whether any file or git object of the guest holds `text`.
    fn guest_has(&self, text: &str) -> bool {
        let objects =
            "find . -name .git | xargs -I@ git --git-dir=@ cat-file --batch-all-objects --batch";
        self.guest(&format!(
            "{{ find . -type f -exec cat {{}} +; {objects}; }} | grep -ac '{text}' || true"
        )) != "0"
    }

    fn host_files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let names = self.host("find . -type f -print0");
        let read = |name: &str| {
            (
                name.into(),
                fs::read(self.config.tree.join(name)).unwrap_or_default(),
            )
        };
        names.split_terminator('\0').map(read).collect()
    }
}

#[test]
fn the_copy_has_the_history_and_the_uncommitted_changes_and_the_repository_is_untouched() {
    let pair = Pair::without_copy(&format!(
        "{REPOSITORY}; git branch other; git tag v1; echo changed >>a; rm b; ln -s /etc/passwd link
        echo new >\"$(printf 'odd \\377\\n*')\"; echo staged >c; chmod +x c; git add c"
    ));
    let before = pair.host_files();
    pair.open().send(true).unwrap();
    assert!(pair.host_files() == before);
    let describe =
        "git log --format=%H; git branch; git tag; cat a c odd*; readlink link; test -x c; ls";
    assert_eq!(pair.guest(describe), pair.host(describe));
    assert_eq!(pair.guest("git status --short -uno"), " M a\n D b");
    assert_eq!(
        (pair.diff(), pair.unpulled(), pair.pull().unwrap()),
        (String::new(), vec![], false)
    );
    assert_eq!(pair.push(), Imported::Unchanged);
}

#[test]
fn no_secret_enters_the_copy() {
    let pair = Pair::new(&format!(
        "{REPOSITORY}; echo committed >old.pem; git add old.pem; git commit -qm pem; echo SECRET >old.pem
        echo SECRET >>a; git stash -q -- a; echo SECRET >b; git commit -qm undone b; git reset -q HEAD~; git checkout b
        mkdir -p deep/.ssh built; for name in .env deep/.ENV.prod deep/.ssh/config built/x staged.key; do echo SECRET >$name; done
        git add staged.key; git init -q nested; echo SECRET >nested/x; echo SECRET >.git/hooks/pre-commit
        git remote add origin https://me:SECRET@example.test/a.git; git config http.extraHeader SECRET; echo VISIBLE >c"
    ));
    pair.host("echo SECRET >later.key; git add later.key; echo more >>a");
    assert_eq!(pair.push(), Imported::Updated);
    assert!(pair.guest_has("VISIBLE") && !pair.guest_has("SECRET"));
    assert_eq!(
        pair.guest("git remote get-url origin; git status --short; ls"),
        "https://example.test/a.git\n M a\n?? c\na\nb\nc"
    );
    let left_out = Record::read(&pair.config).unwrap().left_out;
    assert_eq!(
        left_out.hidden,
        [
            ".env",
            "deep/.ENV.prod",
            "deep/.ssh/config",
            "later.key",
            "old.pem",
            "staged.key"
        ]
    );
    assert_eq!(
        [
            Vec::from_iter(left_out.in_history),
            left_out.ignored,
            left_out.nested
        ],
        [["old.pem"], ["built/"], ["nested"]]
    );

    pair.guest("git commit -qam work");
    pair.pull().unwrap();
    assert_eq!(pair.host("git show lever/x:old.pem"), "committed");
    pair.guest("echo mine >old.pem");
    assert!(pair.diff().contains("+mine"));
}

#[test]
fn a_pull_changes_one_branch_and_nothing_that_the_agent_planted_runs() {
    let pair = Pair::new(REPOSITORY);
    let ran = pair.dir.path().join("ran");
    pair.guest(&format!(
        "echo work >>a; git commit -qam work; git tag planted; echo more >c; echo '* filter=x diff=x merge=x' >.gitattributes
        printf '#!/bin/sh\\ntouch {}\\ncat\\n' >../trap; chmod +x ../trap
        git init -q nested; git -C nested commit -q --allow-empty -m n; git add nested 2>/dev/null; git init -q unborn
        cp -r .git built-common; echo ../built-common >.git/commondir
        for dir in .git built-common nested/.git; do
            for key in core.fsmonitor filter.x.clean filter.x.smudge diff.x.textconv merge.x.driver; do
                git config -f $dir/config $key $PWD/../trap
            done
            for hook in reference-transaction post-index-change; do cp ../trap $dir/hooks/$hook; done
        done",
        ran.display()
    ));
    let before = pair.host_files();
    assert!(pair.diff().contains("+work") && pair.host_files() == before);
    assert!(pair.pull().unwrap() && !pair.pull().unwrap());
    let mut after = pair.host_files();
    after.retain(|name, _| before.contains_key(name) || !name.starts_with("./.git/objects"));
    for name in [
        "./.git/refs/heads/lever/x",
        "./.git/logs/refs/heads/lever/x",
    ] {
        after.remove(Path::new(name)).unwrap();
    }
    assert!(after == before);
    assert_eq!(
        pair.host("git log --format=%s lever/x; git show lever/x:c"),
        "Uncommitted work from the jail\nwork\nfirst\nmore"
    );
    assert_eq!(
        pair.unpulled(),
        [
            "the nested repository nested",
            "the nested repository unborn"
        ]
    );

    pair.host("sed -i.built 1s/.*/top/ a; rm a.built; git commit -qam top");
    assert_eq!(pair.push(), Imported::Updated);
    assert!(!ran.exists());
    pair.guest("git status");
    assert!(ran.exists(), "the trap works");
}

#[test]
fn a_pull_replaces_only_what_an_earlier_pull_wrote() {
    let pair = Pair::new(REPOSITORY);
    for text in ["one", "two"] {
        pair.guest(&format!("echo {text} >c"));
        assert_eq!(pair.unpulled(), ["new"]);
        assert!(pair.pull().unwrap() && pair.unpulled().is_empty());
    }
    assert_eq!(pair.host("git show lever/x:c lever/x@{1}:c"), "two\none");
    pair.host("git branch -D lever/x");
    assert_eq!(pair.unpulled(), ["new"]);
    assert!(pair.pull().unwrap());

    pair.guest("echo three >c");
    pair.host("git switch -q lever/x; git commit -q --allow-empty -m mine");
    assert!(
        pair.pull()
            .unwrap_err()
            .to_string()
            .contains("is checked out")
    );
    pair.host("git switch -q main");
    assert!(
        pair.pull()
            .unwrap_err()
            .to_string()
            .contains("has commits that the jail lacks")
    );
    assert_eq!(
        pair.host("git log -1 --format=%s lever/x; git branch kept lever/x"),
        "mine"
    );
    assert!(pair.pull().unwrap());
}

#[test]
fn work_outside_the_current_branch_counts_as_not_pulled() {
    let pair = Pair::new(&format!(
        "{REPOSITORY}; git switch -qc old; git commit -q --allow-empty -m old; git switch -q main"
    ));
    assert!(pair.unpulled().is_empty());
    pair.guest("git switch -qc side; git commit -q --allow-empty -m side; git switch -q main; echo x >>a; git stash -q");
    assert_eq!(pair.unpulled(), ["the branch side", "the stash"]);
    pair.guest("git stash drop -q; git tag kept side; git branch -qD side; git worktree add -q --detach built");
    assert_eq!(pair.unpulled(), ["the worktree built", "the tag kept"]);
    pair.guest("rm -rf .git built; echo saved >c");
    assert!(pair.pull().unwrap());
    assert_eq!(pair.host("git show lever/x:c"), "saved");
}

#[test]
fn a_push_merges_commits_with_commits_and_files_with_files() {
    let pair = Pair::new(REPOSITORY);
    pair.guest(
        "echo agent >c; git add c; git commit -qm agent; echo last >>a; echo staged >d; git add d",
    );
    pair.host(
        "echo host >b; git commit -qam host; (echo first; cat a) >e; mv e a; echo untracked >f",
    );
    assert_eq!(pair.push(), Imported::Updated);
    assert_eq!(
        pair.guest("sed -n '1p;$p' a; cat b c d f"),
        "first\nlast\nhost\nagent\nstaged\nuntracked"
    );
    assert_eq!(
        pair.guest("git status --short; git log -1 --format=%s"),
        " M a\nA  d\n?? f\nMerge the host's work"
    );
    assert!(!pair.diff().contains("+first") && pair.diff().contains("+last"));

    // The user takes the work, and goes on editing the same lines.
    pair.pull().unwrap();
    pair.host("git stash -qu; git merge -q lever/x; echo reviewed >d; git commit -qam reviewed");
    assert_eq!(pair.push(), Imported::Updated);
    assert_eq!(
        pair.guest("cat d; git status --short; git rev-parse HEAD"),
        pair.host("cat d; git rev-parse HEAD")
    );

    pair.host("git switch -qc next; git rm -q b; git commit -qm next");
    assert_eq!(pair.push(), Imported::Updated);
    assert_eq!(pair.guest("git status -sb; test ! -e b"), "## next");
}

#[test]
fn a_push_that_would_overwrite_work_changes_nothing() {
    for (agent, user) in [
        ("echo agent >b", "echo user >b"),
        (
            "echo agent >b; git commit -qam agent",
            "echo user >b; git commit -qam user",
        ),
        ("echo agent >c", "echo user >c; echo x >>a"),
        ("echo agent >b", "git rm -q b; git commit -qm gone"),
        (
            "echo agent >built",
            "echo user >built; git add -f built; git commit -qm built",
        ),
        (
            "echo agent >built",
            "mkdir built; echo user >built/x; git add -f built",
        ),
        (
            "echo agent >b; git add b; git show HEAD:b >b",
            "echo user >b; git commit -qam user",
        ),
    ] {
        let pair = Pair::new(REPOSITORY);
        let describe = "git rev-parse HEAD; git ls-files -s; find * -type f | sort | xargs head";
        let before = pair.guest(&format!("{agent}; {describe}"));
        pair.host(user);
        assert!(matches!(pair.push(), Imported::Refused(_)), "{agent}");
        assert_eq!(pair.guest(describe), before);
        assert_eq!(
            pair.guest("git rev-parse host/main"),
            pair.host("git rev-parse HEAD")
        );
    }
}

#[test]
fn a_push_from_another_branch_drops_nothing_of_the_first() {
    let pair = Pair::new(&format!(
        "{REPOSITORY}; git switch -qc feature; echo mine >f; git add f; git commit -qm f"
    ));
    pair.guest("git switch -qc own");
    pair.host("echo edit >>f");
    pair.push();
    assert_eq!(pair.guest("git branch --show-current"), "own");
    pair.guest("echo agent >c; git add c; git commit -qm agent");
    pair.host("git checkout -q f; git switch -q main");
    assert_eq!(pair.push(), Imported::Updated);
    pair.pull().unwrap();
    assert_eq!(
        pair.host("git show lever/x:f lever/x:c"),
        "mine\nedit\nagent"
    );
}

#[test]
fn a_push_follows_a_later_shallow_fetch() {
    let commit = "git -C ../origin commit -q --allow-empty -m later";
    let pair = Pair::new(&format!(
        "mkdir ../origin; (cd ../origin; {REPOSITORY}); {commit}; git clone -q --depth 1 file://$PWD/../origin ."
    ));
    pair.host(&format!(
        "{commit}; {commit}; git fetch -q --depth 1; git reset -q --hard origin/main"
    ));
    assert_eq!(pair.push(), Imported::Updated);
    assert_eq!(
        pair.guest("git log --format=%H"),
        pair.host("git rev-parse HEAD")
    );
}

#[test]
fn a_push_applies_a_changed_list_of_hidden_files() {
    let mut pair = Pair::new(&format!(
        "{REPOSITORY}; touch old.pem; git add .; git commit -qm pem"
    ));
    pair.config.hide = vec!["b".to_owned()];
    pair.push();
    assert_eq!(pair.guest("git status --short; ls"), "a\nold.pem");
}

#[test]
fn a_pull_leaves_a_branch_that_is_being_rebased() {
    let pair = Pair::new(REPOSITORY);
    pair.guest("echo one >c");
    pair.pull().unwrap();
    pair.guest("echo two >c");
    pair.host("git rebase -q --exec false main lever/x || true");
    assert!(
        pair.pull()
            .unwrap_err()
            .to_string()
            .contains("is checked out")
    );
}

#[test]
fn submodules_shallow_clones_worktrees_and_empty_repositories_are_copied() {
    let origin = format!(
        "mkdir ../origin; (cd ../origin; {REPOSITORY}; git commit -q --allow-empty -m second)"
    );
    let submodule = format!(
        "{origin}; {REPOSITORY}; git submodule -q add ../origin lib; git commit -qm lib; echo SECRET >lib/.env"
    );
    for script in [
        "git init -q -b main; echo b >b".to_owned(),
        format!("{origin}; git clone -q --depth 1 file://$PWD/../origin ."),
        format!("{origin}; git -C ../origin worktree add -q --detach ../host"),
        REPOSITORY.replace("init", "init --object-format=sha256"),
        format!(
            "{origin}; {REPOSITORY}; git submodule -q add -f ../origin built/lib; git commit -qm lib"
        ),
        format!("{REPOSITORY}; git sparse-checkout set inside; mkdir outside; echo new >outside/x"),
        submodule.clone(),
    ] {
        let pair = Pair::new(&script);
        assert!(pair.unpulled().is_empty(), "{script}");
        pair.guest("git fsck --no-dangling; echo work >>b; git add b; git commit -qm work");
        pair.host("echo user >c");
        assert_eq!(pair.push(), Imported::Updated, "{script}");
        assert!(pair.pull().unwrap());
        assert_eq!(pair.host("git show lever/x:b lever/x:c"), "b\nwork\nuser");
    }
    let pair = Pair::new(&submodule);
    assert_eq!(
        super::find_root(&pair.config.tree.join("lib")).unwrap(),
        pair.config.tree
    );
    assert_eq!(pair.guest("git status --short; echo work >lib/b"), "");
    assert!(!pair.guest_has("SECRET") && pair.diff().contains("+++ b/lib/b"));
    assert!(pair.pull().unwrap() && pair.unpulled().is_empty());
    pair.guest("git submodule -q deinit -f lib");
    assert!(!pair.pull().unwrap());
    assert_eq!(
        pair.unpulled(),
        ["the commits of the removed repository lib"]
    );
    assert_eq!(pair.host("git -C lib show lever/x:b"), "work");
}

#[test]
fn changes_that_could_harm_the_host_are_flagged_and_printed_as_text() {
    let pair = Pair::new(&format!("{REPOSITORY}; echo mine >.env"));
    pair.guest(r"touch .envrc .env; ln -s /etc/passwd out; ln -s a in; ln -s docs .vscode; printf '\033[2J\tx\r\n' >b");
    let copy = pair.open();
    let fetched = copy.fetch().unwrap().remove(0);
    assert_eq!(
        copy.review(&fetched).unwrap(),
        [
            ".env: a checkout or merge may replace your own file of this name",
            ".envrc: a shell runs it",
            ".vscode: an editor runs it",
            "out: a symlink out of the tree, to /etc/passwd",
        ]
    );
    assert!(fetched.diff(false).unwrap().contains("+\\u{1b}[2J\tx\r\n"));
}

/// A reply with the tree that `script` prints, and a pack of every object except `$OMIT`.
fn forged_reply(script: &str) -> String {
    let work = json!([{"head": null, "tree": "%s", "base": null, "nested": [], "worktrees": [], "other_refs": []}]);
    format!(
        r#"cat >/dev/null; blob=$(echo x | git hash-object -w --stdin); {script}
        git cat-file --batch-all-objects --batch-check='%(objectname)' | grep -v "${{OMIT:-none}}" | git pack-objects -q --stdout >../pack
        printf '{{"body":{work},"pack_sizes":[%d]}}\n' $tree $(wc -c <../pack); cat ../pack"#
    )
}

#[test]
fn forged_work_is_refused_and_leaves_the_repository_as_it_was() {
    let pair = Pair::new(REPOSITORY);
    let named = |name: &str| format!("tree=$(printf \"100644 blob $blob\\t{name}\" | git mktree)");
    let bomb = "kind='100644 blob'; tree=$blob; for level in 1 2 3 4 5 6 7 8 9; do
        tree=$(for name in $(seq 10); do printf \"$kind $tree\\t%0200d\\n\" $name; done | git mktree); kind='40000 tree'; done";
    let before = pair.host_files();
    for (script, why) in [
        (forged_reply(&named(".GIT")), "hasDotgit"),
        (forged_reply(&named("..")), "hasDotdot"),
        (
            forged_reply(&format!("{}; OMIT=$blob", named("c"))),
            "refused the objects",
        ),
        (forged_reply("tree=$blob"), "is not a tree"),
        (forged_reply(bomb), "two million"),
        (forged_reply("tree=--help"), "not the id"),
        (
            forged_reply(&named("c")).replace("; cat ../pack", "; head -c 99 ../pack"),
            "cut short",
        ),
        ("true".to_owned(), "not valid"),
    ] {
        pair.guest("git prune");
        pair.forged.replace(Some(script));
        let error = format!("{:#}", pair.pull().unwrap_err());
        assert!(error.contains(why), "{why}: {error}");
        assert!(pair.host_files() == before);
    }
    pair.guest("git prune");
    pair.forged.replace(Some(forged_reply(&named("c"))));
    assert!(pair.pull().unwrap());
}

#[test]
fn a_lost_request_or_reply_loses_no_work() {
    let cut_request = r#"head -c 700 | "$AGENT" copy "$PWD""#;
    let lost_reply = r#""$AGENT" copy "$PWD" >/dev/null"#;
    for failure in [cut_request, lost_reply] {
        let pair = Pair::without_copy(&format!("{REPOSITORY}; echo user >>b"));
        let fail = |is_first| {
            pair.forged.replace(Some(failure.to_owned()));
            assert!(pair.open().send(is_first).is_err());
            pair.forged.take();
        };
        fail(true);
        pair.open().send(true).unwrap();
        pair.guest("echo agent >>a");
        pair.host("seq 1000 >c; echo again >>b");
        fail(false);
        assert_eq!(
            pair.diff()
                .lines()
                .filter(|line| line.starts_with("diff"))
                .count(),
            1
        );
        assert!(!matches!(pair.push(), Imported::Refused(_)));
        assert_eq!(pair.guest("tail -qn1 a b c"), "agent\nagain\n1000");
    }
}
