//! Tests of configs that are refused with exit code 2. Each group's messages form one snapshot.

use crate::fixture::{Instance, KEY, SHOP, empty, shop, snapshot};

/// Each case names a phrase that its message must contain. A refusal for the wrong reason therefore
/// fails even while the snapshots are being regenerated.
macro_rules! refused {
    ($($group:ident { $($title:literal => $cause:literal: $instance:expr;)+ })+) => {$(
        #[test]
        fn $group() {
            snapshot(stringify!($group), &[$(case($title, $cause, $instance)),+].join("\n"));
        }
    )+};
}

refused! {
    keys {
        "misspelt" => ":4: egres:": shop().edit("egress", "egres");
        "in upper case" => "`egress`": shop().edit("egress", "Egress");
        "indented too far" => "top level": shop().edit("egress: closed\n", "").edit("manager:", "manager:\n  egress: closed");
        "not indented" => "under `manager`": shop().edit("cpus: 2", "allow_ports: [80]");
        "misspelt in a tool" => "`allowed_values`": shop().edit("allowed_values", "allowed_value");
        "like no other" => "use one of": shop().edit("  grant_ttl", "  colour");
        "repeated" => "repeated": shop().config(format!("{SHOP}egress: open\n"));
        "repeated in a map" => "repeated": shop().edit("table: [A, B]", "table: [A], table: [C]");
        "blank posture" => ":4: egress:": shop().edit("egress: closed", "egress:");
        "none" => "required": shop().config("# nothing yet\n");
        "with an escape" => "\\u{1b}": shop().edit("cpus", "\"\\e[2J\"");
    }
    private_copy {
        "a blank mode" => "tree_mode": shop().edit("cpus: 2", "tree_mode:");
        "not a repository" => "git init": shop().edit("cpus: 2", "tree_mode: copy");
        "around the config" => "holds this config": shop().dir(".git").edit("tree: workspace", "tree: .\ntree_mode: copy");
        "hiding in a live tree" => "nothing can be hidden": shop().edit("cpus: 2", "hide: [.env]");
        "patterns that hide nothing" => "as in .gitignore": shop().dir("workspace/.git").edit("cpus: 2", "tree_mode: copy\nhide: [./.env, ~/.aws, '#a', '[a', '']");
    }
    agent_settings {
        "variables" => "Lever controls ANTHROPIC_API_KEY": shop().edit("manager:", "manager:\n  env: { ANTHROPIC_API_KEY: a, A-B: c }");
        "a blank setup" => "npm ci": shop().edit("manager:", "manager:\n  setup: ' '");
        "a model with a space" => "not a model": shop().edit("manager:", "manager:\n  model: the best");
        "instructions in the tree" => "inside the tree": shop().file("workspace/a.md", "").edit("manager:", "manager:\n  instructions_file: workspace/a.md");
        "long instructions" => "512 KiB": shop().file("a.md", "x".repeat(600_000)).edit("manager:", "manager:\n  instructions_file: a.md");
        "more than the VM has" => "the VM's 2 CPUs": shop().edit("manager:", "manager:\n  resources: { memory: 3GiB, cpu: 2.5 }");
        "too little" => "at least 10m": shop().edit("manager:", "manager:\n  resources: { memory: 100MiB, cpu: 0 }");
        "too many workers" => "1 to 1000": shop().edit("grant_ttl: 24h", "max_running_workers: 1001");
    }
    unsupported_keys {
        "at the top" => "unsupported": shop().edit("cpus: 2", "tree_backup: {}\nremote: {}\noperator: {}");
        "of agents" => "unsupported": shop().edit("manager:", "manager:\n  claude_settings: {}").edit("obtain: []", "recyclable: true");
        "of the broker" => "unsupported": shop().edit("grant_ttl: 24h", "auto_reenrol: all");
    }
    files {
        "absent" => "lever init": empty("shop");
        "with the other extension" => "lever.yml": empty("shop").file("lever.yml", SHOP);
        "a directory" => "regular file": empty("shop").dir("lever.yaml");
        "over 1 MiB" => "1 MiB": shop().config(format!("{SHOP}#{}", " ".repeat(1 << 20)));
        "in Latin-1" => ":2:": shop().config(b"name: shop\n# caf\xe9\n");
        "in UTF-16, cut short" => ":2: this is neither": shop().config(b"\xff\xfea\0\n\0b");
        "in UTF-32" => "neither UTF-8": shop().config(b"\xff\xfe\0\0a\0\0\0");
        "a second document" => ":4: a second": shop().edit("egress", "---\negress");
        "indented with a tab" => "tabs": shop().edit("  prompt_file", "\tprompt_file");
        "an open bracket" => "not valid YAML": shop().edit("[5432]", "[5432");
        "a bare star" => "quote": shop().edit("op: read", "op: *");
        "a tag" => "`!`": shop().edit("prompt.md", "!include prompt.md");
        "a line break that editors hide" => "U+2028": shop().edit("egress: closed", "# note\u{2028}egress: open");
        "in Markdown fences" => "Markdown": shop().config(format!("```yaml\n{SHOP}```\n"));
        "a no-break space" => "space on line 1": shop().edit("name: ", "name:\u{a0}");
        "a key file" => "right file": shop().config(KEY);
        "aliases of a long number" => "digits": shop().config(format!("a: &a 1.{}\nb: [{}]", "0".repeat(500_000), "*a,".repeat(100_000)));
        "a list" => "a map": shop().config("- name: shop\n");
        "aliases of aliases" => "too large": shop().config(alias_bomb());
        "aliases of a long text" => "too large": shop().config(format!("a: &a {}\nb: [{}]", "x".repeat(500_000), "*a,".repeat(100_000)));
        "an alias inside its anchor" => "own anchor": shop().config("a: &a [*a]");
        "brackets without end" => "brackets": shop().config("[".repeat(1 << 20));
    }
    values {
        "another backend" => "qemu, lima, orbstack": shop().edit("lima", "docker");
        "no backend" => "required": shop().edit("backend: lima\n", "");
        "a name like a flag" => ":1: name:": shop().edit("shop", "-shop");
        "a name like a path" => "workers[0].name": shop().edit("workers:\n", "workers:\n  - { name: ../a, dir: a }\n");
        "resources" => "3 problems": shop().edit("cpus: 2", "cpus: 0\nmemory: 4096\ndisk: 10MiB");
        "nested on OrbStack" => "OrbStack": shop().edit("lima", "orbstack\nnested_virt: true");
        "a negative lifetime" => "negative": shop().edit("24h", "-5m");
        "no lifetime" => "out of range": shop().edit("24h", "0s");
        "a lifetime with no unit" => "not a duration": shop().edit("24h", "3600");
        "an upstream with no scheme" => "llm_upstream": broker("llm_upstream: models.example");
        "an upstream with a password" => "a user": broker(&format!("llm_upstream: https://me:{KEY}@models.example"));
        "an image like a flag" => "manager.image": shop().edit("localhost/agent", "--privileged");
        "an image from a file" => "image name": shop().edit("localhost/agent", "oci-archive:lever/a.tar");
        "an image from a lookalike" => "registries": shop().edit("localhost/agent", "localhost.example/agent");
        "an image with no digest" => "sha256": shop().edit("digest: false", "digest: true");
        "an archive with no image" => "add `image`": shop().file("a.tar", "").edit("image: localhost/agent", "image_tar: a.tar");
    }
    several_at_once {
        "of meaning" => "5 problems": shop().edit("cpus", "cpu").edit("lima", "lime").edit("5432", "8444").edit("24h", "soon").mode("../key", 0o644);
        "of shape" => "4 problems": shop().edit("cpus", "cpu").edit("[5432]", "5432").edit(" op: read,", "").edit("true", "maybe");
    }
    trees {
        "the root" => "whole": tree(".");
        "absolute" => "absolute": tree("/srv/tree");
        "in the home directory" => "absolute": tree("~/tree");
        "not given" => "required": shop().edit("tree: workspace\n", "");
        "not there" => "does not exist": tree("gone");
        "a file" => "not a directory": tree("prompt.md");
        "with two dots" => "`..`": tree("workspace/..");
        "the state" => "keys": tree(".lever-state").dir(".lever-state");
        "in the state, in upper case" => "keys": tree(".LEVER-STATE/a");
        "linked to the root" => "symbolic link": tree("t").link("t", ".");
        "linked out" => "symbolic link": tree("t").dir("../other").link("t", "../other");
        "under a link out" => "symbolic link": tree("t/a").dir("../other/a").link("t", "../other");
        "linked to the state" => "keys": tree("t").dir(".lever-state/a").link("t", ".lever-state/a");
        "linked through itself" => "inside itself": tree("workspace/t").link("workspace/t", ".");
        "holding the state to come" => "keys": shop().link(".lever-state", "workspace/state");
        "holding the config" => "holds this config": empty("a").file("t/c", "{ name: a, backend: qemu, tree: t }").link("lever.yaml", "t/c");
    }
    workers {
        "nested" => "overlaps": second_worker("name: b, dir: workers/worker/b");
        "equal but for case" => "overlaps": second_worker("name: b, dir: Workers/WORKER");
        "equal through a link" => "symbolic link": second_worker("name: b, dir: b").dir("workspace/workers/worker").link("workspace/b", "workers/worker");
        "under a link out" => "symbolic link": shop().link("workspace/workers", "..");
        "the tree" => "whole": second_worker("name: b, dir: ./");
        "out of the tree" => "`..`": second_worker("name: b, dir: ../b");
        "a file" => "not a directory": shop().file("workspace/workers/worker", "");
        "like a mount option" => "mount option": second_worker("name: b, dir: 'b:/etc'");
        "in a read-only directory" => "read-only": second_worker("name: b, dir: policy/b");
        "a linked read-only directory" => "symbolic link": shop().edit("[policy]", "[p]").link("workspace/p", "policy");
        "nested read-only directories" => "overlaps": shop().edit("[policy]", "[policy, policy/a]");
        "with one name" => "another worker": second_worker("name: worker, dir: b");
        "named manager" => "the manager's name": second_worker("name: manager, dir: b");
        "named as the manager" => "the manager's name": broker("manager_identity: worker");
    }
    trusted_files {
        "a key in the tree" => "inside the tree": shop().file("workspace/key", KEY).edit("~/key", "workspace/key");
        "a key linked into the tree" => "inside the tree": shop().file("workspace/key", KEY).link("k", "workspace/key").edit("~/key", "k");
        "a key through the tree" => "through the tree": shop().link("workspace/key", "../../key").edit("~/key", "workspace/key");
        "a key with a hard link" => "hard link": shop().hard_link("workspace/key", "../key");
        "a key that all can read" => "chmod 600": shop().mode("../key", 0o644);
        "a key that a group can read" => "chmod 600": shop().mode("../key", 0o640);
        "an empty key" => "empty": shop().file("../key", "\n");
        "an absent key" => "does not exist": shop().edit("~/key", "gone");
        "a key in place of its path" => "secret itself": shop().edit("~/key", KEY);
        "a prompt in the tree" => "inside the tree": shop().file("workspace/p.md", "").edit("prompt.md", "../shop/workspace/p.md");
        "an absent prompt" => "does not exist": shop().edit("prompt.md", "gone.md");
        "an archive in the tree" => "inside the tree": second_worker("name: b, dir: b, image: localhost/b, image_tar: workspace/b.tar");
        "a credential in the tree" => "inside the tree": subscription().edit("closed", "open").edit("manager:", "manager:\n  credential_file: workspace/t");
        "a program in the tree" => "inside the tree": shop().edit("lever-tool-db", "./workspace/tool");
        "a script in the tree" => "inside the tree": shop().edit("lever-tool-db", "env, A=1, python3.12, -u, workspace/tool");
        "a module in the tree" => "inside the tree": shop().edit("lever-tool-db", "python3, -m, workspace.tool");
        "a key of 65 KiB" => "over 64 KiB": shop().file("../key", "k".repeat(65 << 10));
        "two archives of one image" => "another archive": second_worker("name: b, dir: b, image: localhost/agent, image_tar: b.tar").edit("manager:", "manager:\n  image_tar: a.tar").file("a.tar", "a").file("b.tar", "b");
        "a shell line into the tree" => "inside the tree": shop().edit("lever-tool-db", "sh, -c, 'exec workspace/tool --serve'");
    }
    counts {
        "257 workers" => "256": shop().edit("workers:\n", &format!("workers:\n{}", numbered("  - { name: wN, dir: wN }\n")));
        "257 read-only directories" => "256": shop().edit("[policy]", &format!("[{}policy]", numbered("pN, ")));
    }
    ports {
        "the admin port" => "admin port": shop().edit("5432", "5432, 8444");
        "a moved admin port" => "admin port": broker("admin_port: 5432");
        "the tools' ports" => "without a token": shop().edit("5432", "3201, 3300");
        "no ports" => "3 problems": shop().edit("5432", "0, 70000, 080");
        "one port for both listeners" => "both": broker("jail_port: 8444");
        "a tool on the admin port" => "broker's own": shop().edit("3300/mcp", "8444/bootstrap");
        "two tools on one port" => "taken": shop().edit("3300", "3201");
        "the broker as its own upstream" => "broker's own": broker("llm_upstream: http://localhost:8444");
    }
    tools {
        "on the LAN" => "allow_non_loopback": shop().edit("127.0.0.1:3300", "192.0.2.7:3300");
        "on every address" => "not a loopback": shop().edit("127.0.0.1:3201", "0.0.0.0:3201");
        "on a name like loopback" => "not a loopback": shop().edit("127.0.0.1:3300", "127.0.0.1.example:3300");
        "on localhost" => "127.0.0.1:3300": shop().edit("127.0.0.1:3300", "localhost:3300");
        "with no port" => "ADDRESS:PORT": shop().edit(":3201", "");
        "named llm" => "reserved": shop().edit("notes", "llm");
        "named like a path" => "valid name": shop().edit("notes", "../llm");
        "with one name" => "another tool": shop().edit("notes", "DB");
        "external, with a command" => "does not run": shop().edit("external: true", "external: true, command: [notes]");
        "coarse, but not external" => "only an external": shop().edit("external: true", "command: [notes]").edit("/mcp", "");
        "coarse, with limits" => "2 problems": shop().edit("coarse", "coarse, operations: [{ name: a }], allowed_values: { a: [b] }");
        "fine, with no operations" => "no operation": shop().edit("coarse", "fine");
        "fine, with a wildcard" => "pattern": shop().edit("operations: [", "operations: [{ name: '*' }, ");
        "with an operation twice" => "twice": shop().edit("operations: [", "operations: [{ name: read }, ");
        "with a limit on the token" => "_capability": shop().edit("table: [A, B]", "_capability: [A]");
        "first-party, with a path" => "path": shop().edit(":3201", ":3201/mcp");
        "257 of them" => "256": shop().edit("security:", &format!("{}security:", numbered("    - { name: tN, external: true, gate: coarse, backend: '127.0.0.1:4N' }\n")));
        "with no allowed value" => "no value": shop().edit("[A, B]", "[]");
        "with a misspelt limit" => "`table`": shop().edit("table: [A, B]", "tabel: [A, B]");
    }
    grants {
        "of an undeclared tool" => "did you mean `db`": shop().edit("tool: db", "tool: dbs");
        "of an undeclared operation" => "no operation": shop().edit("obtain: []", "obtain: [{ tool: db, op: write }]");
        "of all of a fine tool" => "no operation": shop().edit("op: read", "op: '*'");
        "of part of a coarse tool" => "one grant for all": shop().edit("tool: db", "tool: notes");
        "to an undeclared agent" => "no agent": shop().edit("to: [worker]", "to: [wroker]");
        "to nobody" => "no agent": shop().edit("to: [worker]", "to: []");
    }
    llm_auth {
        "a subscription behind closed egress" => ":4: egress:": subscription();
        "a worker that differs" => "mixed": shop().edit("obtain: []", "llm_auth: subscription");
        "a manager that differs" => "mixed": shop().edit("manager:", "manager:\n  llm_auth: subscription");
        "a worker left on the default" => "mixed": shop().edit("closed", "open").edit("  llm_auth: api-key\n", "").edit("manager:", "manager:\n  llm_auth: subscription");
        "a credential beside a key" => "no credential": shop().edit("manager:", "manager:\n  credential_file: ~/key");
    }
}

#[test]
fn a_list_over_its_limit_is_the_only_problem_reported() {
    let list = |item: &str| {
        String::from_iter((100..500).map(|number| item.replace('N', &number.to_string())))
    };
    let tools = list("    - { name: tN, external: true, gate: coarse, backend: '127.0.0.1:4N' }\n");
    let instance = shop().edit("security:", &format!("{tools}security:"));
    let instance = instance.edit(
        "obtain: []",
        &format!("obtain: [{}]", list("{ tool: tN, op: '*' }, ")),
    );
    assert_eq!(
        instance.refusal(&["config", "check"]),
        "lever: lever.yaml:18: broker.tools: there are 402 tools; keep at most 256\n"
    );
}

#[test]
fn the_search_for_problems_ends_when_more_are_found_than_are_shown() {
    let floods = [
        shop().edit(
            "obtain: []",
            &format!("obtain: [{}]", numbered("{ tool: db, op: opN }, ")),
        ),
        shop().edit(
            "obtain: []",
            &format!("obtain: [{}]", numbered("{ tool: tN, op: read }, ")),
        ),
        shop().edit("[worker]", &format!("[{}]", numbered("wN, "))),
        shop().edit("cpus: 2", &numbered("keyN: 1\n")),
    ];
    for instance in floods {
        let message = instance.refusal(&["config", "check"]);
        assert!(
            message.starts_with("lever: lever.yaml has more than 30 problems\n"),
            "{message}"
        );
        assert!(
            message.lines().filter(|line| line.contains("; ")).count() == 30,
            "{message}"
        );
    }
}

fn case(title: &str, cause: &str, instance: Instance) -> String {
    let message = instance.refusal(&["config", "check"]);
    assert!(message.contains(cause), "{title}: {message}");
    assert!(!message.contains(KEY), "{title}: {message}");
    format!("# {title}\n{message}")
}

fn tree(path: &str) -> Instance {
    shop().edit("tree: workspace", &format!("tree: {path}"))
}

fn broker(line: &str) -> Instance {
    shop().edit("grant_ttl: 24h", line)
}

fn second_worker(keys: &str) -> Instance {
    shop().edit("broker:", &format!("  - {{ {keys} }}\nbroker:"))
}

/// Repeats `text` 256 times, replacing `N` with a different number each time.
fn numbered(text: &str) -> String {
    (100..356)
        .map(|number| text.replace('N', &number.to_string()))
        .collect()
}

fn subscription() -> Instance {
    shop()
        .edit("api-key", "subscription")
        .edit("  api_key_file: ~/key\n", "")
}

fn alias_bomb() -> String {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(10));
    format!("a0: &a0 x\n{}", (1..20).map(level).collect::<String>())
}
