//! What only RDMA can get wrong. These run on the two Soft-RoCE devices of `tests/rdma-lab`.

use crate::command_line::dpucoll;
use crate::deaths::running;
use dpucoll::{Collective, Op};
use dpucoll_common::memory::Mapping;
use dpucoll_common::rdma::{
    self, Access, Capacity, Connection, Devices, Domain, Event, Hub, Shape,
};
use dpucoll_tests::case::{Case, Kind, Memory};
use dpucoll_tests::cluster::{Agent, Cluster, each};
use dpucoll_tests::process::{assert_says, built, eventually, failure, success};
use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

pub fn number(path: String) -> usize {
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

fn of_both_devices(counter: &str) -> usize {
    (0..2)
        .map(|device| {
            number(format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/{counter}"))
        })
        .sum()
}

/// Drops a share of the packets between the devices, until it is dropped itself.
pub struct Loss;

fn tc(verb: &str, rest: &[&str]) {
    ["net0", "net1"].iter().for_each(|link| {
        drop(success(Command::new("tc").args(["qdisc", verb, "dev", link, "root"]).args(rest)))
    });
}

impl Loss {
    pub fn of(share: &str) -> Self {
        tc("add", &["netem", "loss", share]);
        Self
    }
}

impl Drop for Loss {
    fn drop(&mut self) {
        tc("delete", &[]);
    }
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn the_devices_count_the_payload_as_reads_and_writes() {
    const BYTES: usize = 2 << 20;
    let cluster = Cluster::new(2, &[]);
    let ranks = cluster.team(&[0, 1]);
    let counts = || {
        [
            of_both_devices("sent_pkts"),
            of_both_devices("rdma_sends"),
            number("/sys/class/net/lo/statistics/tx_bytes".into()),
        ]
    };
    let before = counts();
    Case { memory: Memory::Library, ..Case::new(Kind::Allreduce, 2, BYTES / 4) }.run(&ranks);
    let [packets, sends, by_tcp] = std::array::from_fn(|index| counts()[index] - before[index]);
    // Each node reads the message, passes it to the other in two halves, and writes it.
    assert!(
        packets >= 6 * BYTES / 4096 && sends < packets / 20 && by_tcp < BYTES / 50,
        "{packets} {sends} {by_tcp}"
    );
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn an_operation_takes_a_few_work_requests_for_each_chunk() {
    const RUNS: f64 = 8.0;
    let cluster = Cluster::new(2, &[]);
    let ranks = cluster.team(&[0, 1]);
    let series = ["work_requests", "doorbells"]
        .map(|name| ["host", "fabric"].map(|link| format!("rdma_{name}_total{{link=\"{link}\"}}")));
    let counts = || {
        series
            .as_flattened()
            .iter()
            .map(|series| cluster.agents[0].metric(series))
            .collect::<Vec<_>>()
    };
    for (bytes, chunks) in [(8, 0.0), (4096, 1.0), (1 << 20, 4.0)] {
        let of_shards =
            || cluster.agents[0].metric("rdma_work_requests_total{link=\"host-shards\"}");
        let (before, shards_before) = (counts(), of_shards());
        each(&ranks, |rank| {
            (0..RUNS as usize).for_each(|_| {
                rank.team.run(Collective::allreduce(Op::Sum), vec![0u8; bytes]).unwrap()
            })
        });
        let mean: Vec<_> =
            counts().iter().zip(before).map(|(after, before)| (after - before) / RUNS).collect();
        writeln!(
            std::io::stderr(),
            "\n{bytes} B: work requests to host and fabric, and their batches: {mean:?}"
        )
        .unwrap();
        // A shard confirms its writes with a read.
        let to_host = mean[0] + (of_shards() - shards_before) / RUNS;
        assert!(
            (1.0 + 2.0 * chunks..2.0 + if bytes > 4096 { 3.0 } else { 2.0 } * chunks)
                .contains(&to_host)
                && mean[1] <= 3.0 + 3.0 * chunks
        );
    }
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn results_are_right_when_one_packet_in_a_hundred_is_lost() {
    let cluster = Cluster::new(2, &[]);
    let (ranks, _loss, retried) =
        (cluster.team(&[0, 1, 0]), Loss::of("1%"), of_both_devices("completer_retry_err"));
    for kind in
        [Kind::Allreduce, Kind::Allgather, Kind::Alltoallv, Kind::Broadcast, Kind::ReduceScatter]
    {
        [5, 40_009].into_iter().for_each(|count| drop(Case::new(kind, 3, count).run(&ranks)));
    }
    assert!(of_both_devices("completer_retry_err") > retried);
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn a_cut_link_is_an_error_within_seconds() {
    let cluster = Cluster::new(2, &[]);
    // Rank 0 reaches its agent across the link, and rank 1's agent reaches that agent across it.
    let ranks = running(&cluster, &[0, 1], "50000");
    let (_cut, since) = (Loss::of("100%"), Instant::now());
    assert_says(ranks[0].line(), &["AgentUnavailable"]);
    assert_says(ranks[1].line(), &["NodeLost Some(0)", "gets no answer"]);
    assert!(since.elapsed() < Duration::from_secs(30));
}

fn with_little_memlock(command: &Command) -> Command {
    let mut limited = Command::new("setpriv");
    limited
        .args(["--bounding-set", "-ipc_lock", "prlimit", "--memlock=131072"])
        .arg(command.get_program())
        .args(command.get_args());
    limited.envs(command.get_envs().map(|(name, value)| (name, value.unwrap())));
    limited
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn each_fault_in_the_set_up_names_its_fix() {
    let cluster = Cluster::new(1, &[]);
    let doctor = || {
        let mut command = dpucoll("doctor");
        command.env("DPUCOLL_AGENT", &cluster.agents[0].host);
        command
    };
    let rank = || cluster.commands(&built("test-rank"), &[0], &["repeat", "1"]).remove(0);
    let agent = || Agent::command(&built("dpucoll-agent"), &cluster.socket(1), 1, &[]);
    assert_says(
        success(&mut doctor()),
        &[
            "rxe0 port 1 is up",
            "GID 1 (198.18.0.1, RoCE v2)",
            env!("CARGO_PKG_VERSION"),
            "read and wrote",
        ],
    );
    for command in [&doctor as &dyn Fn() -> Command, &rank, &agent] {
        assert_says(
            failure(&mut with_little_memlock(&command())),
            &["memlock limit is 128 KiB", "ulimit -l"],
        );
        assert_says(
            failure(command().env("DPUCOLL_RDMA__DEVICE", "mlx5_9")),
            &["rdma.device", "rxe0 port 1, rxe1 port 1"],
        );
        assert_says(
            failure(command().env("DPUCOLL_RDMA__GID_INDEX", "9")),
            &["no GID 9", "rdma.gid_index", "198.18.0.1"],
        );
    }
    assert_says(
        failure(rank().env("DPUCOLL_RDMA__PARTITION_KEY", "0x8005")),
        &["not in partition 0x8005", "rdma.partition_key"],
    );
    assert_says(
        failure(rank().env("DPUCOLL_RDMA__GID_INDEX", "0")),
        &["cannot reach fe80:", "rdma.gid_index"],
    );
    assert_says(
        failure(rank().env("DPUCOLL_HOST__SECRET", "not-the-right-secret")),
        &["Denied", "host.secret"],
    );
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn a_key_allows_only_its_access_in_its_domain_while_it_lives() {
    let (ports, settings) = (rdma::survey(), rdma::Settings::default());
    let first = settings.candidates(&ports, Default::default()).unwrap()[0];
    let place = Devices::default().open(&settings, first).unwrap();
    let [near, far] = [(); 2].map(|()| Domain::new(place.device.clone()).unwrap());
    let memory = Mapping::anonymous(4096).unwrap();
    let is_writable = |remote| {
        let access = Access::ReadWrite;
        let shape = Shape { depth: 16, slot_bytes: 64, inline_bytes: 0, has_credits: true, access };
        let capacity = Capacity { receives: 16, large_sends: 0, message_bytes: 64, sends: 16 };
        let [mut writer, mut target] = [&near, &far].map(|domain| {
            Connection::new(&Hub::new(domain.clone(), capacity, 0).unwrap(), &place, shape).unwrap()
        });
        writer.connect(&target.endpoint()).and(target.connect(&writer.endpoint())).unwrap();
        writer.write_bytes(&[1], remote);
        writer.send(&[], 0, Some(()));
        writer.ring().unwrap();
        let mut has_finished = false;
        eventually("the write ends", || {
            writer.poll(|event| has_finished |= matches!(event, Event::Finished(()))).is_err()
                || has_finished
        });
        has_finished
    };
    let regions =
        [(&far, Access::ReadWrite), (&far, Access::ReadConstant), (&near, Access::ReadWrite)]
            .map(|(domain, access)| domain.register_mapping(&memory, access).unwrap());
    let remotes = regions.each_ref().map(|region| region.remote);
    assert_eq!(remotes.map(is_writable), [true, false, false]);
    drop(regions);
    assert!(!is_writable(remotes[0]));
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn an_mpi_program_uses_dpus_across_nodes_and_its_ranks_within_one() {
    let cluster = Cluster::new(2, &[]);
    let settings = cluster.folder.path().join("host.toml");
    for (nodes, words) in [
        (2, ["offloaded 2, passed 1", "on the agent"]),
        (1, ["offloaded 1, passed 2", "by the waiting ranks"]),
    ] {
        let agents: Vec<_> = cluster.agents[..nodes].iter().map(|agent| &agent.host).collect();
        std::fs::write(&settings, format!("agents = {agents:?}")).unwrap();
        let mut mpirun = Command::new("mpirun.mpich");
        mpirun
            .args(["-n", "2"])
            .arg(built("dpucoll"))
            .args(["run", "--mpi", "--"])
            .arg(std::env::var("DPUCOLL_TEST_MPI_PROGRAM").unwrap());
        assert_says(
            success(
                mpirun
                    .env("DPUCOLL_HOST_CONFIG", &settings)
                    .env("DPUCOLL_MPI_REPORT", "1")
                    .env("UCX_TLS", "self,sm"),
            ),
            &words,
        );
    }
}
