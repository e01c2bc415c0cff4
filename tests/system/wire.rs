//! Agents and their peers, met by a peer that is written from `docs/protocol.md`.

use dpucoll::{Collective, JoinOptions, TeamId};
use dpucoll_common::auth::{Handshake, Key, Role};
use dpucoll_tests::cluster::Cluster;
use dpucoll_tests::process::{PATIENCE, assert_says};
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

const SECRET: &str = "a-secret-of-this-cluster";
const NOTICE: u32 = 2;

fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn say(mut stream: &TcpStream, message: &Value) {
    stream.write_all(&dpucoll_common::control::encode(message).unwrap()).unwrap();
}

fn read(mut stream: &TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

fn hear(stream: &TcpStream) -> Value {
    let len = bytemuck::pod_read_unaligned::<u32>(&read(stream, 4));
    serde_json::from_slice(&read(stream, len as usize)).unwrap()
}

fn hello(to: &str, [oldest, newest]: [u32; 2]) -> Value {
    json!({
        "versions": {"oldest": oldest, "newest": newest}, "nonce": Key::default(), "from": "stranger:1", "to": to,
        "transport": "tcp", "timeout": {"secs": 8, "nanos": 0}, "fingerprint": null,
        "is_to_aggregator": false, "shard": 0, "tls": false, "of_a_later_version": true,
    })
}

fn send_frame(mut stream: &TcpStream, kind: u32, body: &[u8]) {
    stream
        .write_all(&[bytemuck::bytes_of(&[kind, body.len() as u32]), &[7; 56], body].concat())
        .unwrap();
}

#[test]
fn an_agent_of_an_earlier_version_is_refused_with_both_versions_named() {
    let cluster = Cluster::new(1, &[("FABRIC__SECRET", SECRET)]);
    let stream = connect(&cluster.agents[0].fabric);
    say(&stream, &hello(&cluster.agents[0].fabric, [2, 2]));
    assert_says(&hear(&stream)["Refused"], &["protocol 4 to 4", "2 to 2", "upgrade"]);
}

#[test]
fn a_later_agent_is_met_at_this_version_and_what_only_it_knows_is_ignored() {
    let cluster = Cluster::new(1, &[("FABRIC__SECRET", SECRET)]);
    let (agent, stream) = (&cluster.agents[0], connect(&cluster.agents[0].fabric));
    let hello = hello(&agent.fabric, [4, 9]);
    say(&stream, &hello);
    let answer = hear(&stream)["Challenge"].take();
    let known = [
        "versions",
        "nonce",
        "from",
        "to",
        "is_to_aggregator",
        "shard",
        "transport",
        "tls",
        "timeout",
        "fingerprint",
    ];
    let greeting: Value = known.into_iter().map(|field| (field, hello[field].clone())).collect();
    let terms = json!([greeting, answer["nonce"], answer["version"]]);
    say(&stream, &json!(Handshake::new(&terms, &[], SECRET.as_bytes()).prove(Role::Caller)));
    assert!(hear(&stream)["Accepted"].is_array());

    send_frame(&stream, 99, b"a frame of a later version");
    send_frame(&stream, NOTICE, br#"{"OfALaterVersion":[1,2]}"#);
    send_frame(&stream, NOTICE, br#"{"Shrink":"Call"}"#);
    let frames = std::iter::repeat_with(|| {
        let [kind, len]: [u32; 2] = bytemuck::pod_read_unaligned(&read(&stream, 64)[..8]);
        (kind, read(&stream, len as usize))
    });
    let (_, reply) = frames.take(8).find(|(kind, _)| *kind == NOTICE).unwrap();
    assert_says(String::from_utf8(reply).unwrap(), &["Retired"]);
    assert_eq!(agent.status()["peers"]["stranger:1"], 4);
}

/// A host has its agent dial the host's own port, and passes the proof on to another agent.
#[test]
fn a_proof_cannot_be_passed_on() {
    let (cluster, hub) = Cluster::aggregated(2, &[], &[]);
    for (callee, changed, cause) in [
        (&cluster.agents[1], Some(("to", json!(cluster.agents[1].fabric))), "changed on its way"),
        (&hub, Some(("from", json!("stranger:1"))), "changed on its way"),
        (&hub, Some(("is_to_aggregator", json!(true))), "changed on its way"),
        (&hub, None, "must be named as it advertises itself"),
    ] {
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let id = TeamId {
            token: Key::random().unwrap(),
            agent: relay.local_addr().unwrap().to_string(),
        };
        let team = cluster.agents[0].connect().join(&id, JoinOptions::new(0, 2)).unwrap();
        let (near, far) = (relay.accept().unwrap().0, connect(&callee.fabric));
        let mut hello = hear(&near);
        changed.into_iter().for_each(|(field, value)| hello[field] = value);
        say(&far, &hello);
        say(&near, &hear(&far));
        say(&far, &hear(&near));
        let answer = hear(&far);
        assert_says(&answer["Refused"], &[cause]);
        say(&near, &answer);
        let barrier = Collective::barrier().timeout(Duration::from_secs(60));
        assert_says(team.run(barrier, ()).unwrap_err(), &[cause]);
    }
}
