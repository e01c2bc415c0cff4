//! What a real card and a real network ask for, as far as Soft-RoCE can show it.

use crate::command_line::dpucoll;
use crate::rdma::{Loss, number};
use dpucoll::raw::Operation;
use dpucoll::{Collective, DataType, Op};
use dpucoll_common::memory::Mapping;
use dpucoll_tests::case::{Case, Kind};
use dpucoll_tests::cluster::{Agent, Cluster, each};
use dpucoll_tests::process::{Process, assert_says, built, eventually, success};
use std::io::{Read, Write};
use std::process::Command;
use std::time::Duration;

fn run(line: &str) -> String {
    success(Command::new("bash").args(["-ec", line]))
}

/// A second cable, between `rxe2` and `rxe3`, which the lab has laid.
struct SecondPair;

impl SecondPair {
    fn new() -> Self {
        run("rdma link add rxe2 type rxe netdev net2; rdma link add rxe3 type rxe netdev net3");
        Self
    }
}

impl Drop for SecondPair {
    fn drop(&mut self) {
        run("rdma link delete rxe2; rdma link delete rxe3");
    }
}

/// Drops all that leaves an interface.
struct Cut(&'static str);

impl Cut {
    fn new(interface: &'static str) -> Self {
        run(&format!("tc qdisc add dev {interface} root netem loss 100%"));
        Self(interface)
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        run(&format!("tc qdisc delete dev {} root", self.0));
    }
}

fn sent_by(device: &str) -> usize {
    number(format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts"))
}

fn pinned_kib(pid: impl std::fmt::Display) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmPin")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Agents whose hosts are local, so that only the fabric is RDMA.
fn with_local_hosts(devices: &[&str], settings: &[(&str, &str)]) -> Cluster {
    let mut cluster = Cluster::new(0, &[]);
    for (node, devices) in devices.iter().enumerate() {
        let socket = cluster.socket(node);
        let mut command = Agent::command(&built("dpucoll-agent"), &socket, node, settings);
        command.env("DPUCOLL_HOST__LISTEN", &socket).env("DPUCOLL_RDMA__DEVICE", devices);
        cluster.agents.push(Agent::start(&mut command));
    }
    cluster
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn a_removed_device_fails_its_teams_and_serves_again_when_it_returns() {
    let _cable = SecondPair::new();
    let cluster = Cluster::each_with([[("RDMA__DEVICE", "rxe3")], [("RDMA__DEVICE", "rxe2")]]);
    let start = |arguments: &[&str]| {
        let mut commands = cluster.commands(&built("test-rank"), &[0, 1], arguments);
        let on_device =
            |command: &mut Command| Process::start(command.env("DPUCOLL_RDMA__DEVICE", "rxe2"));
        commands.iter_mut().map(on_device).collect::<Vec<_>>()
    };
    let ranks = start(&["repeat", "50000"]);
    ranks.iter().for_each(|rank| drop(rank.line()));
    // Soft-RoCE waits until every user has closed the device.
    run("rdma link delete rxe3");
    assert_says(ranks[0].line(), &["AgentUnavailable", "rxe3 has been removed"]);
    assert_says(ranks[1].line(), &["Lost Some(0)", "rxe3 has been removed"]);
    drop(ranks);
    eventually("it is not ready", || cluster.agents[0].get("/readyz").0 == 503);
    assert_eq!([cluster.agents[0].get("/healthz").0, cluster.agents[1].get("/readyz").0], [200; 2]);

    run("rdma link add rxe3 type rxe netdev net3");
    eventually("it is ready", || cluster.agents[0].get("/readyz").0 == 200);
    start(&["repeat", "50000"]).iter().for_each(|rank| assert_says(rank.line(), &["running"]));
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn either_port_may_fail_under_traffic_and_is_used_again_when_it_returns() {
    let _cable = SecondPair::new();
    let settings = [("FABRIC__TIMEOUT", "6s"), ("RDMA__TIMEOUT", "")];
    let fabric = with_local_hosts(&["rxe0,rxe2", "rxe1,rxe3"], &settings);
    survives_each_port("the fabric", &fabric);
    drop(fabric);
    let settings = [("RDMA__DEVICE", "rxe1,rxe3"), ("ENGINE__SHARDS", "2")];
    let cards = Cluster::each_with([settings, settings]);
    survives_each_port("the host link", &cards);
    assert!(cards.agents[0].metric("rdma_work_requests_total{link=\"host-shards\"") > 0.0);
}

/// Each rank checks every result, and goes on until it is told to stop.
fn survives_each_port(what: &str, cluster: &Cluster) {
    let mut commands = cluster.commands(&built("test-rank"), &[0, 1], &["steady", "1", "300000"]);
    let start =
        |command: &mut Command| Process::start(command.env("DPUCOLL_RDMA__DEVICE", "rxe0,rxe2"));
    let mut ranks: Vec<_> = commands.iter_mut().map(start).collect();
    ranks.iter().for_each(|rank| assert_says(rank.line(), &["running"]));
    let operations = || cluster.agents[0].metric("operations_total");
    // Probes alone would not make so many in time.
    let await_data_on = |device| {
        let before = sent_by(device);
        eventually("the port carries data", || sent_by(device) > before + 4000);
    };
    for (interface, device) in [("net0", "rxe0"), ("net2", "rxe2")] {
        await_data_on("rxe0");
        let (cut, before) = (Cut::new(interface), operations());
        eventually(&format!("{what} goes on without {device}"), || {
            assert!(ranks.iter_mut().all(Process::is_running), "{what} failed without {device}");
            operations() > before + 6.0
        });
        drop(cut);
    }
    await_data_on("rxe2");
    ranks[0].tell("stop");
    assert_says(ranks[0].line(), &["longest_us"]);
    assert!(ranks.iter_mut().all(|rank| rank.wait().success()));
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn a_device_that_cannot_be_opened_is_skipped_and_named() {
    let cluster = Cluster::new(1, &[]);
    let without_rxe0 = "mount -t tmpfs none /run/hidden; cp -a /dev/infiniband/uverbs1 /run/hidden; \
        mount --bind /run/hidden /dev/infiniband; exec \"$0\" doctor";
    std::fs::create_dir_all("/run/hidden").unwrap();
    let mut doctor = Command::new("unshare");
    doctor.args(["--mount", "sh", "-ec", without_rxe0]).arg(built("dpucoll"));
    assert_says(
        success(doctor.env("DPUCOLL_AGENT", &cluster.agents[0].host)),
        &["rxe0 port 1 is skipped: cannot open rxe0", "the default is rxe1", "read and wrote"],
    );
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn packets_carry_the_traffic_class_of_their_host_or_agent() {
    let cluster =
        Cluster::new(1, &[("RDMA__TRAFFIC_CLASS", "104"), ("RDMA__PARTITION_KEY", "0x7fff")]);
    let protocol = i32::from((libc::ETH_P_IP as u16).to_be());
    let mut tap =
        socket2::Socket::new(socket2::Domain::PACKET, socket2::Type::DGRAM, Some(protocol.into()))
            .unwrap();
    let mut doctor = dpucoll("doctor");
    success(
        doctor
            .env("DPUCOLL_AGENT", &cluster.agents[0].host)
            .env("DPUCOLL_RDMA__TRAFFIC_CLASS", "96"),
    );
    tap.set_nonblocking(true).unwrap();
    let (mut packet, mut seen) = ([0; 64], std::collections::BTreeSet::new());
    while tap.read(&mut packet).is_ok() {
        let is_roce = packet[9] == 17 && packet[22..24] == 4791u16.to_be_bytes();
        if is_roce {
            seen.insert((packet[15], packet[1]));
        }
    }
    assert_eq!(Vec::from_iter(seen), [(1, 96), (2, 104)]);
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn a_link_waits_for_as_long_as_the_timeout_says() {
    let settings = [("FABRIC__TIMEOUT", "20s"), ("RDMA__TIMEOUT", "")];
    let cluster = with_local_hosts(&["rxe0", "rxe1"], &settings);
    let ranks = cluster.team(&[0, 1]);
    let cut = Loss::of("100%");
    std::thread::scope(|scope| {
        scope.spawn(|| (std::thread::sleep(Duration::from_secs(9)), drop(cut)));
        Case::new(Kind::Allreduce, 2, 50_000).run(&ranks);
    });
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn a_peer_takes_no_queue_of_its_own_and_little_pinned_memory() {
    let devices = ["rxe0", "rxe1", "rxe1", "rxe1", "rxe1"];
    let cluster = with_local_hosts(&devices, &[("ENGINE__POOL_SIZE", "1MiB")]);
    let agent = &cluster.agents[0];
    let after_reaching = |peer| {
        each(&cluster.team(&[0, peer]), |rank| rank.team.run(Collective::barrier(), ()).unwrap());
        let queues =
            run(&format!("rdma resource show cq pid {}", agent.process.pid)).lines().count();
        (pinned_kib(agent.process.pid), queues)
    };
    let all: Vec<_> = (1..devices.len()).map(after_reaching).collect();
    writeln!(std::io::stderr(), "\npinned KiB and completion queues, by peers: {all:?}").unwrap();
    assert_eq!((agent.metric("peers"), all[0].1, all[3].1), (4.0, 1, 1));
    assert!(all[3].0 - all[0].0 <= 3 * 16);
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn completions_outnumber_a_silent_hosts_receives() {
    let cluster = Cluster::new(1, &[]);
    let rank = &cluster.team(&[0])[0];
    let post = |value| rank.team.post(Collective::allreduce(Op::Sum), vec![value; 16]).unwrap();
    let requests: Vec<_> = (0..3000u32).map(post).collect();
    eventually("all have run", || cluster.agents[0].metric("operations_total") == 3000.0);
    assert!(
        requests
            .into_iter()
            .zip(0..)
            .all(|(request, value)| request.wait().unwrap() == [value; 16])
    );
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn small_ordinary_buffers_are_copied_and_not_registered() {
    let cluster = Cluster::new(1, &[]);
    let ranks = cluster.team(&[0, 0]);
    let regions =
        |bytes: usize| run("rdma resource show mr").matches(&format!("mrlen {bytes} ")).count();
    for (len, registered) in [(1000, 0), (100_000, 2)] {
        let (input, mut output) = (vec![3u32; len], vec![0; len]);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                ranks[0].team.run(Collective::allreduce(Op::Sum), (&input, &mut output)).unwrap()
            });
            eventually("it is posted", || {
                cluster.agents[0].status()["teams"][0]["operations"][0].is_object()
            });
            let during = regions(4 * len);
            ranks[1].team.run(Collective::allreduce(Op::Sum), vec![4u32; len]).unwrap();
            assert_eq!(during, registered);
        });
        assert_eq!(output, vec![7; len]);
    }
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
#[allow(unsafe_code)]
fn a_mapped_file_gets_its_result_or_a_clear_error() {
    let cluster = Cluster::new(1, &[]);
    let (rank, input) = (&cluster.team(&[0])[0], vec![5u8; 1 << 20]);
    let (file, _) = Mapping::create_shared("output", input.len()).unwrap();
    let operation = Operation::new(Collective::allreduce(Op::Sum), DataType::U8)
        .input(input.as_ptr(), input.len())
        .output(file.as_ptr(), input.len());
    // SAFETY: both buffers outlive the wait.
    unsafe {
        operation.post(&rank.team).unwrap().wait().unwrap();
        assert!(std::slice::from_raw_parts(file.as_ptr(), input.len()) == input);
        libc::mprotect(file.as_ptr().cast(), input.len(), libc::PROT_READ);
        assert_says(operation.post(&rank.team).unwrap_err().to_string(), &["mapping of a file"]);
    }
}

#[test]
#[ignore = "it needs Soft-RoCE; tests/rdma-lab runs it"]
fn qualifying_under_mpirun_writes_a_report_without_secrets() {
    let cluster = Cluster::new(2, &[dpucoll_tests::cluster::SECRET]);
    let (settings, report) =
        (cluster.folder.path().join("host.toml"), cluster.folder.path().join("report"));
    let agents: Vec<_> = cluster.agents.iter().map(|agent| &agent.host).collect();
    std::fs::write(&settings, format!("agents = {agents:?}")).unwrap();
    let mut mpirun = Command::new("mpirun.mpich");
    mpirun.args(["-n", "2"]).arg(built("dpucoll")).args(["doctor", "--qualify", "-o"]).arg(&report);
    let output = mpirun.env("DPUCOLL_HOST_CONFIG", &settings).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let report = std::fs::read_to_string(report).unwrap();
    writeln!(std::io::stderr(), "\n{report}").unwrap();
    assert_says(
        &report,
        &[
            "2 ranks on 2 nodes",
            "ok    exscan",
            "--pcie-rate",
            "--link-rate",
            "copy_below",
            "programs' memory is pinned",
            "1 of 1 ports are up",
            "last receive is",
            "PASSED",
        ],
    );
    assert!(!report.contains("a-secret"));
}
