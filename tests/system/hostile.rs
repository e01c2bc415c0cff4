//! A host or a stranger that breaks the rules harms only itself.

use dpucoll::internal::{Connection, HostSettings};
use dpucoll::{DataType, ErrorKind};
use dpucoll_common::board::{Board, Geometry};
use dpucoll_common::call::Call;
use dpucoll_common::control::Request;
use dpucoll_common::descriptor::{Area, Descriptor, Lane, Receipt, Space, Verb};
use dpucoll_common::memory::{Mapping, Window, Words};
use dpucoll_common::team::{JoinRequest, Origin};
use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::{Agent, Cluster};
use dpucoll_tests::process::{PATIENCE, assert_says, eventually};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// A session that writes its own ring, in a team of one with handle 1 and with a buffer under key 1.
struct Rogue {
    _connection: Connection,
    ring: Window,
    board: Board<Words>,
    bell: OwnedFd,
    position: u64,
}

impl Rogue {
    fn new(agent: &Agent) -> Self {
        let connection = Connection::open(&agent.host, &HostSettings::default()).unwrap();
        let files = connection
            .ask(&Request::OpenLocal { probe_address: 0, probe: Default::default() }, &[])
            .unwrap()
            .1;
        let [ring, bell] = files.try_into().unwrap();
        connection.ask(&Request::Ready, &[]).unwrap();
        let (buffer, file) = Mapping::create_shared("rogue", 4096).unwrap();
        connection.ask(&Request::Share { key: 1 }, &[file.as_fd()]).unwrap();
        let ring = Arc::new(Mapping::open_shared(ring).unwrap());
        let board = Board::new(Words(ring.clone()), Geometry::new(connection.welcome.ring_entries))
            .unwrap();
        let mut rogue =
            Self { _connection: connection, ring: Window::whole(ring), board, bell, position: 0 };

        let origin = Origin::Id(agent.connect().new_team_id().unwrap());
        let join = serde_json::to_vec(&JoinRequest {
            is_lazy: false,
            job_rank: Default::default(),
            origin,
            rank: Default::default(),
            size: 1,
            name: "rogue".into(),
            algorithms: "".into(),
        })
        .unwrap();
        Window::from(buffer).write(&join);
        rogue
            .run(Descriptor {
                side: Area::new(Space::Shared, 1, 0, join.len() as u64),
                ..Descriptor::new(Verb::Join, 1)
            })
            .unwrap();
        rogue
    }

    fn post(&mut self, descriptor: Descriptor) -> Receipt {
        let receipt = Receipt { slot: self.position as u32, serial: 1 };
        self.board.push(&mut self.position, &Descriptor { receipt, ..descriptor });
        dpucoll_common::control::bell::ring(&self.bell);
        receipt
    }

    fn run(&mut self, descriptor: Descriptor) -> dpucoll::Result<()> {
        let receipt = self.post(descriptor);
        eventually("it completes", || self.board.is_complete(receipt));
        self.board.completion(receipt).unwrap().outcome().map(drop)
    }
}

fn copy(input: Area, output: Area) -> Descriptor {
    let mut descriptor = Descriptor {
        input,
        output,
        ..Descriptor::operate(1, &Call::new(Kind::Allreduce, DataType::U8, 1000))
    };
    descriptor.id.lane = Lane::ORDINARY;
    descriptor
}

fn own(offset: u64) -> Area {
    Area::new(Space::Shared, 1, offset, 1000)
}

#[test]
fn a_host_cannot_name_memory_that_is_not_its_own() {
    let cluster = Cluster::new(1, &[]);
    let victim = cluster.agents[0].connect();
    let secrets: Vec<_> = (0..3).map(|_| victim.alloc::<u8>(2 << 20).unwrap()).collect();
    Rogue::new(&cluster.agents[0]).run(copy(own(0), own(2000))).unwrap();
    for (area, cause) in [
        (Area::new(Space::Shared, 2, 0, 1000), "no buffer 2"),
        (own(3097), "outside a buffer"),
        (own(u64::MAX), "outside a buffer"),
        (own(0).with_range(0, 999), "needs 1000"),
        (Area::new(Space::Process, 0, secrets[0].as_ptr().addr() as u64, 1000), "may not attach"),
        (Area::new(Space::Remote, 1, 0, 1000), "cannot use"),
        (Area::new(Space::Inline, 0, 0, 1000), "do not fit"),
    ] {
        assert_says(Rogue::new(&cluster.agents[0]).run(copy(own(0), area)).unwrap_err(), &[cause]);
    }
    assert!(secrets.iter().all(|secret| secret.iter().all(|byte| *byte == 0)));
    let huge = Descriptor { side: own(0).with_range(0, 1 << 40), ..copy(own(0), own(2000)) };
    assert_eq!(
        Rogue::new(&cluster.agents[0]).run(huge).unwrap_err().kind(),
        ErrorKind::LimitReached
    );
}

#[test]
fn a_host_that_scribbles_on_its_ring_or_rewrites_what_it_posted_harms_only_itself() {
    let cluster = Cluster::new(1, &[("HOST__RING_ENTRIES", "4")]);
    let (bystanders, rng) = (cluster.team(&[0, 0]), &mut fastrand::Rng::with_seed(5));
    for round in 0..300 {
        let mut rogue = Rogue::new(&cluster.agents[0]);
        for sequence in 0..20 {
            let mut descriptor = copy(own(0), own(2000));
            descriptor.id.sequence = sequence;
            if rng.bool() {
                bytemuck::bytes_of_mut(&mut descriptor)[rng.usize(..192)] = rng.u8(..8);
            }
            rogue.post(descriptor);
            // Two rounds in three spare the ring's positions, so that the session lasts.
            let start = if round % 3 == 0 { 0 } else { 512 };
            (0..rng.usize(..4))
                .for_each(|_| rogue.ring.part(rng.usize(start..1536), 1).write(&[rng.u8(..)]));
            std::thread::yield_now();
        }
        Case::new(Kind::Allreduce, 2, 100).run(&bystanders);
    }
    eventually("their sessions have gone", || {
        cluster.agents[0].metric("sessions") == 2.0 && cluster.agents[0].metric("teams") == 1.0
    });
}

#[test]
fn garbage_and_silent_and_slow_connections_are_dropped_and_stall_nobody() {
    let cluster = Cluster::new(2, &[]);
    let agent = &cluster.agents[0];
    let garbage: Vec<u8> =
        (0..3000u32).map(|index| (index.wrapping_mul(0x9e37_79b9) >> 13) as u8).collect();
    let mut strangers = Vec::new();
    for opening in
        [&garbage[..], b"", b"\xff\xff\xff\xff", b"\x40\0\0\0{\"Hel", b"GET /metrics HTTP/1.1\r\nA"]
            .repeat(10)
    {
        let tcp = [&agent.fabric, &agent.http]
            .map(|address| OwnedFd::from(std::net::TcpStream::connect(address).unwrap()));
        for socket in tcp
            .into_iter()
            .chain([std::os::unix::net::UnixStream::connect(&agent.host).unwrap().into()])
        {
            rustix::net::sockopt::set_socket_timeout(
                &socket,
                rustix::net::sockopt::Timeout::Recv,
                Some(PATIENCE),
            )
            .unwrap();
            strangers.push(std::fs::File::from(socket));
            strangers.last().unwrap().write_all(opening).unwrap();
        }
    }
    Case::new(Kind::Allreduce, 2, 100_000).run(&cluster.team(&[0, 1]));
    assert_eq!(agent.get("/healthz").0, 200);
    for mut stranger in strangers {
        assert!(
            !stranger
                .read_to_end(&mut Vec::new())
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        );
    }
}
