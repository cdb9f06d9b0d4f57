use std::net::IpAddr;

use super::*;

fn rules(allow: &[&str], deny: &[&str]) -> NameRules {
    let opening = |text: &&str| {
        let entry: AllowEntry = text.parse().unwrap();
        let Target::Hosts(hosts) = entry.target.clone() else {
            panic!("{text} is a preset");
        };
        Opening { hosts, entry }
    };
    let denials = Vec::from_iter(deny.iter().map(|text| text.parse().unwrap()));
    NameRules::new(
        &Vec::from_iter(allow.iter().map(opening)),
        &denials,
        &[8444],
    )
}

fn destination(text: &str) -> Destination {
    Destination::parse(text, Some(443)).unwrap()
}

#[test]
fn a_name_matches_only_at_a_dot_and_on_its_ports() {
    let rules = rules(
        &[
            "API.example.com.",
            "*.example.org",
            "db.example.net:5432",
            "198.51.100.7:22",
        ],
        &["paste.example.org", "*.paste.example.org"],
    );
    let decide = |to| rules.decide(&destination(to)).rule();
    for to in [
        "api.example.com",
        "Api.Example.COM.:80",
        "a.example.org",
        "a.b.c.example.org:80",
        "db.example.net:5432",
        "198.51.100.7:22",
    ] {
        assert_eq!(decide(to), EgressRule::AllowHosts, "{to}");
    }
    for to in [
        "example.com",
        "x.api.example.com",
        "xapi.example.com",
        "api.example.com.evil.test",
        "api.example.com:8443",
        "example.org",
        "badexample.org",
        "db.example.net",
        "198.51.100.7",
    ] {
        assert_eq!(decide(to), EgressRule::NotListed, "{to}");
    }
    for to in [
        "paste.example.org",
        "PASTE.example.org.",
        "x.paste.example.org",
    ] {
        assert_eq!(decide(to), EgressRule::DenyHosts, "{to}");
    }
}

#[test]
fn an_empty_list_allows_nothing() {
    assert!(
        !rules(&[], &[])
            .decide(&destination("example.com"))
            .is_allowed()
    );
}

#[test]
fn what_a_resolver_could_read_in_another_way_is_no_name() {
    for text in [
        "",
        ".",
        "a..b",
        "a.b..",
        "a.test\0.example.org",
        "a\r\n.example.org",
        "[example.org]",
        "a b.test",
        "exаmple.org",
        "a.test/x",
        "u@a.test",
        "-a.test",
        "2130706433",
        "0x7f000001",
        "0177.0.0.1",
        "127.1",
        "a.0x",
        "a%2e.test",
        "a\\.test",
    ] {
        assert!(text.parse::<Host>().is_err(), "{text:?}");
    }
    assert!(format!("{}.test", "a".repeat(64)).parse::<Host>().is_err());
    assert!(format!("{}test", "a.".repeat(125)).parse::<Host>().is_err());
}

#[test]
fn a_bad_entry_is_refused_with_its_fix() {
    for (text, fix) in [
        ("*", "anyone's server"),
        ("*:443", "anyone's server"),
        ("*.com", "anyone's server"),
        ("*.co.uk.", "anyone's server"),
        ("a.*.example.org", "before a domain"),
        ("*example.org", "before a domain"),
        ("https://example.org/x", "leave out the scheme"),
        ("example.org:0", "1 to 65535"),
        ("example.org:+1", "1 to 65535"),
        ("npn", "did you mean `npm`"),
        ("198.51.100.7", "needs a port"),
        ("10.0.0.5:5432", "write private:10.0.0.5:5432"),
        ("private:169.254.169.254:80", "never"),
        ("private:127.0.0.1:80", "allow_ports"),
        ("[fd00::1]:80", "IPv4"),
        ("bücher.example", "xn--"),
    ] {
        let error = text.parse::<AllowEntry>().unwrap_err();
        assert!(error.contains(fix), "{text}: {error}");
    }
    for text in ["0.0.0.0/0", "a.test:22", "github", "*"] {
        assert!(text.parse::<DenyEntry>().is_err(), "{text}");
    }
}

#[test]
fn an_entry_reads_back_as_itself() {
    for text in [
        "NPM",
        "private:go",
        "npm.",
        "private.:80",
        "private:db:5432",
        "*.A.test:1",
    ] {
        let entry: AllowEntry = text.parse().unwrap();
        assert_eq!(entry.to_string().parse(), Ok(entry), "{text}");
    }
    for text in ["npm.", "*.com", "192.0.2.9/24", "2001:db8::1"] {
        let entry: DenyEntry = text.parse().unwrap();
        assert_eq!(entry.to_string().parse(), Ok(entry), "{text}");
    }
}

#[test]
fn an_answer_is_judged_by_where_it_leads() {
    let rules = rules(
        &[
            "public.test",
            "private:own.test",
            "private:own.test:8444",
            "*.own.test",
        ],
        &["192.0.2.0/24"],
    );
    let on_link = ["203.0.113.0/25".parse().unwrap()];
    let decide = |to, address: &str| {
        let address: IpAddr = address.parse().unwrap();
        rules
            .decide_address(&destination(to), address, &on_link)
            .rule()
    };
    for address in ["198.51.100.7", "2001:db8::7", "64:ff9b::198.51.100.7"] {
        assert_eq!(decide("public.test", address), EgressRule::AllowHosts);
    }
    for address in [
        "10.1.2.3",
        "127.0.0.2",
        "::1",
        "100.64.0.1",
        "203.0.113.9",
        "fd00::1",
        "::ffff:10.1.2.3",
        "::ffff:127.0.0.1",
        "64:ff9b::10.1.2.3",
        "64:ff9b::203.0.113.9",
        "2002:a01:203::1",
    ] {
        assert_eq!(
            decide("public.test", address),
            EgressRule::PrivateAddress,
            "{address}"
        );
        assert_eq!(
            decide("x.own.test", address),
            EgressRule::PrivateAddress,
            "{address}"
        );
        assert_eq!(
            decide("own.test", address),
            EgressRule::AllowHosts,
            "{address}"
        );
    }
    for address in [
        "169.254.169.254",
        "::ffff:169.254.169.254",
        "64:ff9b::169.254.169.254",
        "fd00:ec2::254",
        "100.100.100.200",
        "168.63.129.16",
        "0.0.0.0",
        "::",
        "224.0.0.1",
        "fe80::1",
        "64:ff9b:1::1",
    ] {
        assert_eq!(
            decide("own.test", address),
            EgressRule::ForbiddenAddress,
            "{address}"
        );
    }
    for address in ["127.0.0.1", "::1", "::ffff:127.0.0.1", "203.0.113.1"] {
        assert_eq!(
            decide("own.test:8444", address),
            EgressRule::ForbiddenAddress,
            "{address}"
        );
    }
    assert_eq!(decide("own.test:8444", "10.1.2.3"), EgressRule::AllowHosts);
    for address in ["192.0.2.1", "::ffff:192.0.2.1", "64:ff9b::192.0.2.1"] {
        assert_eq!(
            decide("own.test", address),
            EgressRule::DenyHosts,
            "{address}"
        );
    }
}
