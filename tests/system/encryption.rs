//! `tls = true`

use dpucoll::{Collective, JoinOptions, Op};
use dpucoll_tests::case::{Case, collectives};
use dpucoll_tests::cluster::{Cluster, SECRET, each};
use dpucoll_tests::process::assert_says;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

const TLS: (&str, &str) = ("TLS", "true");

#[test]
fn every_collective_matches_the_reference() {
    let cluster = Cluster::new(3, &[TLS]);
    let (ranks, mut rng) = (cluster.team(&[0, 1, 2, 0]), fastrand::Rng::with_seed(19));
    for (kind, count) in
        collectives().flat_map(|kind| [(kind, 3), (kind, dpucoll_tests::cluster::scaled(70_001))])
    {
        Case::random(kind, 4, count, &mut rng).run(&ranks);
    }
}

/// Passes on every connection, and keeps what the callers and the callee say.
fn tap(listener: TcpListener, to: String) -> Arc<Mutex<Vec<u8>>> {
    let seen = Arc::<Mutex<Vec<u8>>>::default();
    let (kept, pump) =
        (seen.clone(), |mut from: TcpStream, mut to: TcpStream, kept: Arc<Mutex<Vec<u8>>>| {
            let mut bytes = [0; 1 << 16];
            while let Ok(len @ 1..) = from.read(&mut bytes) {
                kept.lock().unwrap().extend(&bytes[..len]);
                let _ = to.write_all(&bytes[..len]);
            }
            let _ = to.shutdown(std::net::Shutdown::Write);
        });
    std::thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            let Ok(callee) = TcpStream::connect(&to) else { return };
            for (from, to) in [(&caller, &callee), (&callee, &caller)] {
                let (from, to, kept) =
                    (from.try_clone().unwrap(), to.try_clone().unwrap(), kept.clone());
                std::thread::spawn(move || pump(from, to, kept));
            }
        }
    });
    seen
}

#[test]
fn payloads_cannot_be_read_on_the_fabric() {
    const WORDS: &[u8] = b"a-payload-to-find";
    for is_on in ["false", "true"] {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let fronts =
            listeners.each_ref().map(|listener| listener.local_addr().unwrap().to_string());
        let backs = fronts.each_ref().map(|front| front.replace("127.0.0.1", "127.0.0.2"));
        let settings = |node: usize| {
            [
                ("TLS", is_on),
                ("FABRIC__ADVERTISE", &fronts[node][..]),
                ("FABRIC__LISTEN", &backs[node][..]),
            ]
        };
        let cluster = Cluster::each_with([0, 1].map(settings));
        let taps: Vec<_> = listeners
            .into_iter()
            .zip(backs.clone())
            .map(|(front, back)| tap(front, back))
            .collect();
        let ranks = cluster.team(&[0, 1]);
        for copies in [1, 100_000] {
            each(&ranks, |rank| {
                rank.team.run(Collective::allreduce(Op::Max), WORDS.repeat(copies)).unwrap()
            });
        }
        let seen: Vec<u8> = taps.iter().flat_map(|tap| tap.lock().unwrap().clone()).collect();
        assert!(seen.len() > 3_000_000);
        assert_eq!(seen.windows(WORDS.len()).any(|window| window == WORDS), is_on == "false");
    }
}

#[test]
fn agents_that_differ_in_tls_or_in_their_secret_refuse_each_other() {
    for (second, words) in [
        ([SECRET, ("TLS", "false")], "`tls` is set on only one"),
        ([("FABRIC__SECRET", "another-secret-of-its-own"), TLS], "fabric.secret differ"),
    ] {
        let cluster = Cluster::each_with([[SECRET, TLS], second]);
        let sessions = [0, 1].map(|node| cluster.agents[node].connect());
        let id = sessions[0].new_team_id().unwrap();
        let teams =
            [0, 1].map(|rank| sessions[rank].join(&id, JoinOptions::new(rank as u32, 2)).unwrap());
        assert_says(teams[1].ready().unwrap_err(), &[words]);
    }
}
