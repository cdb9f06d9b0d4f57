//! Tests of tickets and certificates.

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair};
use serde_json::json;

use crate::support::*;

fn enrol(instance: &Instance, ticket: &str, csr: &str) -> Reply {
    instance
        .client(None)
        .post("/enrol", json!({ "ticket": ticket, "csr": csr }))
}

#[test]
fn a_ticket_is_spent_only_by_a_good_request_for_its_own_name() {
    let instance = Instance::start(Mock::always_ok());
    let (ticket, key) = (instance.ticket("worker"), new_key());
    assert_eq!(hex::decode(&ticket).unwrap().len(), 32);
    let p384 = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap();

    enrol(&instance, &"0".repeat(64), &csr("worker", &key)).refused(403, "ticket-unknown");
    enrol(&instance, &ticket, &csr("manager", &key)).refused(403, "cn-mismatch");
    enrol(&instance, &ticket, "not PEM").refused(400, "bad-csr");
    enrol(&instance, &ticket, &csr("worker", &p384)).refused(400, "bad-csr");
    enrol(&instance, &ticket, &csr("worker", &key)).ok();
    enrol(&instance, &ticket, &csr("worker", &key)).refused(403, "ticket-spent");
}

#[test]
fn only_one_concurrent_enrolment_can_use_a_ticket() {
    let instance = Instance::start(Mock::always_ok());
    let (ticket, csr) = (instance.ticket("worker"), csr("worker", &new_key()));
    let winners = std::thread::scope(|scope| {
        let racers: Vec<_> = (0..8)
            .map(|_| scope.spawn(|| enrol(&instance, &ticket, &csr).status))
            .collect();
        racers
            .into_iter()
            .map(|racer| racer.join().unwrap())
            .filter(|status| *status == 200)
            .count()
    });
    assert_eq!(winners, 1);
}

#[test]
fn a_ticket_expires() {
    let mut instance = Instance::new(Mock::always_ok());
    instance.config["broker"]["ticket_ttl"] = json!("1s");
    instance.restart();
    let ticket = instance.ticket("manager");
    std::thread::sleep(std::time::Duration::from_millis(1100));
    enrol(&instance, &ticket, &csr("manager", &new_key())).refused(403, "ticket-expired");
}

#[test]
fn only_the_key_is_taken_from_a_csr() {
    let instance = Instance::start(Mock::always_ok());
    let greedy = |name: &str| {
        let mut params = CertificateParams::new(["host.test".to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params
            .distinguished_name
            .push(DnType::OrganizationName, "root");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.serialize_request(&new_key()).unwrap().pem().unwrap()
    };
    let enrolled = enrol(&instance, &instance.ticket("worker"), &greedy("worker"));
    let renewed = instance
        .enrol("worker")
        .post("/renew", json!({ "csr": greedy("manager") }));
    for reply in [enrolled, renewed] {
        let (_, pem) = x509_parser::pem::parse_x509_pem(reply.field("cert").as_bytes()).unwrap();
        let cert = pem.parse_x509().unwrap();
        assert_eq!(cert.subject().to_string(), "CN=worker");
        assert!(!cert.is_ca() && cert.subject_alternative_name().unwrap().is_none());
        let usage = cert.extended_key_usage().unwrap().unwrap().value;
        assert!(usage.client_auth && !usage.server_auth);
        assert_eq!(
            (cert.validity().not_after - cert.validity().not_before)
                .unwrap()
                .whole_hours(),
            24
        );
    }
}

#[test]
fn only_the_manager_provisions_and_only_declared_workers() {
    let instance = Instance::start(Mock::always_ok());
    instance
        .enrol("worker")
        .post("/provision", json!({ "worker": "other" }))
        .refused(403, "not-manager");
    for name in ["manager", "stranger"] {
        instance
            .manager()
            .post("/provision", json!({ "worker": name }))
            .refused(403, "unknown-agent");
    }
    instance
        .admin("POST /bootstrap", json!({}))
        .refused(403, "already-bootstrapped");
}

#[test]
fn every_route_but_enrol_needs_a_certificate() {
    let instance = Instance::start(Mock::always_ok());
    for path in [
        "/renew",
        "/provision",
        "/request",
        "/tools",
        "/mcp/ext/",
        "/llm/v1/messages",
        "/nowhere",
    ] {
        instance
            .client(None)
            .post(path, json!({}))
            .refused(403, "no-certificate");
    }
    assert_eq!(
        instance.manager().send("GET /tools", &[], "").ok(),
        json!({ "tools": ["ext", "notes"] })
    );
    instance
        .manager()
        .post("/bootstrap", json!({}))
        .refused(404, "unknown-route");
    instance
        .manager()
        .send("GET /request", &[], "")
        .refused(405, "wrong-http-method");
}

#[test]
fn a_foreign_or_lapsed_certificate_fails_the_handshake() {
    let (instance, foreign, key) = (
        Instance::start(Mock::always_ok()),
        Instance::start(Mock::always_ok()),
        new_key(),
    );
    let tools = |cert: String| {
        instance
            .client(Some((&cert, &key)))
            .try_send("GET /tools", &[], "")
    };
    tools(instance.certify("manager", &key, -600, 600))
        .unwrap()
        .ok();
    for cert in [
        foreign.certify("manager", &key, -600, 600),
        instance.certify("manager", &key, -600, -60),
    ] {
        assert_has(&tools(cert).unwrap_err().to_string(), "alert");
    }
    eventually("both are audited", || {
        instance
            .read(".lever-state/audit.jsonl")
            .matches("bad-certificate")
            .count()
            == 2
    });
}

#[test]
fn a_connection_does_not_outlive_its_certificate() {
    let (instance, key) = (Instance::start(Mock::always_ok()), new_key());
    let mut connection = instance
        .client(Some((&instance.certify("manager", &key, -60, 4), &key)))
        .connect()
        .unwrap();
    let mut tools = || connection.exchange("GET /tools", &[], "").unwrap();
    eventually("it is refused", || tools().status != 200);
    tools().refused(403, "certificate-expired");
}

#[test]
fn the_serving_certificate_has_the_aliases_and_no_other_name() {
    let instance = Instance::start(Mock::always_ok());
    let mut client = instance.client(None);
    for (name, valid) in [
        ("127.0.0.1", true),
        ("host.test", true),
        ("10.0.2.2", true),
        ("other.test", false),
    ] {
        client.server_name = name;
        assert_eq!(client.connect().is_ok(), valid, "{name}");
    }
}
