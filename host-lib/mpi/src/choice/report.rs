//! What `DPUCOLL_MPI_REPORT=1` prints, from every rank's profile.

use super::profile::{Measured, Sort, Totals};
use super::table::Bytes;
use crate::call::{Reason, Runner};
use crate::host::{self, ABI, array, out};
use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

/// A smaller share of the wall time is lost in the noise between runs.
const WORTHWHILE_PERCENT: f64 = 3.0;

/// Every rank calls this, and rank 0 prints.
pub fn print(own: &Measured) {
    let (rank, size) = host::place(ABI.world);
    let mut own = serde_json::to_vec(own).unwrap_or_default();
    let (mut len, mut lens) = (own.len() as i32, vec![0i32; size as usize]);
    host!("Gather", out(&mut len), 4, ABI.byte, array(&mut lens), 4, ABI.byte, 0, ABI.world);
    let mut places: Vec<_> =
        lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect();
    let mut all = vec![0u8; lens.iter().map(|len| *len as usize).sum()];
    host!(
        "Gatherv",
        array(&mut own),
        len,
        ABI.byte,
        array(&mut all),
        array(&mut lens),
        array(&mut places),
        ABI.byte,
        0,
        ABI.world
    );
    if rank == 0 {
        let ranks: Vec<Measured> =
            serde_json::Deserializer::from_slice(&all).into_iter().map_while(Result::ok).collect();
        let _ = std::io::stderr().write_all(
            [fates(&ranks), shares(&ranks), times(&ranks), advice(&ranks)].concat().as_bytes(),
        );
    }
}

/// The first line counts rank 0's calls. Each of the rest counts those of the rank that made the most.
fn fates(ranks: &[Measured]) -> String {
    let first = |passed: bool| -> u64 {
        let own = ranks.iter().take(1).flat_map(|rank| &rank.totals);
        own.filter(|(sort, _)| sort.taker.is_err() == passed).map(|(_, totals)| totals.calls).sum()
    };
    let mut by_rank = BTreeMap::<_, Vec<u64>>::new();
    for (index, rank) in ranks.iter().enumerate() {
        for (sort, totals) in &rank.totals {
            by_rank.entry((sort.taker, &sort.function)).or_insert_with(|| vec![0; ranks.len()])
                [index] += totals.calls;
        }
    }
    let mut text = format!("dpucoll: offloaded {}, passed {}\n", first(false), first(true));
    for ((taker, function), counts) in by_rank {
        let fate = taker
            .map_or_else(|reason| format!("left to MPI: {reason}"), |runner| runner.to_string());
        text += &format!("  {:>9} MPI_{function:<22} {fate}\n", counts.iter().max().unwrap_or(&0));
    }
    text
}

/// As a share of the wall time.
fn percent(ranks: &[Measured], time: impl Fn(&Sort, &Totals) -> Duration) -> f64 {
    let all = ranks.iter().flat_map(|rank| &rank.totals);
    100.0
        * all
            .map(|(sort, totals)| time(sort, totals))
            .sum::<Duration>()
            .div_duration_f64(wall(ranks))
}

fn wall(ranks: &[Measured]) -> Duration {
    ranks.iter().map(|rank| rank.wall).sum()
}

fn shares(ranks: &[Measured]) -> String {
    let exposed = |ranks| percent(ranks, |_, totals| totals.exposed);
    let (all, transfer) = (exposed(ranks), percent(ranks, |_, totals| totals.transfer));
    let each = ranks.chunks(1).map(exposed).enumerate();
    let (rank, most) = each.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
    let point_to_point = ranks.iter().map(|rank| rank.point_to_point).sum::<Duration>();
    let seconds = wall(ranks).as_secs_f64() / ranks.len() as f64;
    format!(
        "dpucoll: collectives took {:.3} s of {seconds:.3} s, or {all:.1}%, as a mean of {} ranks; on rank {rank}, {most:.1}%\n\
         dpucoll: of the wall time, waiting for late ranks took {:.1}%, transfer {transfer:.1}%, and point-to-point calls {:.1}%\n",
        seconds * all / 100.0,
        ranks.len(),
        all - transfer,
        100.0 * point_to_point.div_duration_f64(wall(ranks)),
    )
}

fn times(ranks: &[Measured]) -> String {
    let mean = |total: Duration| total.as_secs_f64() / ranks.len() as f64;
    let mut rows = BTreeMap::<_, Totals>::new();
    for (sort, totals) in ranks.iter().flat_map(|rank| &rank.totals) {
        let by = match sort.taker {
            Err(_) => "MPI",
            Ok(Runner::Agent) => "agent",
            Ok(Runner::LeadersOverAgent | Runner::Pooled) => "both",
            Ok(Runner::Ranks | Runner::LeadersOverHost | Runner::GatherOverHost) => "ranks",
        };
        let row = rows.entry((sort.name, !sort.is_blocking, sort.size, by)).or_default();
        row.calls += totals.calls;
        row.bytes = row.bytes.saturating_add(totals.bytes);
        row.exposed += totals.exposed;
        row.transfer += totals.transfer;
        row.hidden += totals.hidden;
    }
    let mut text = String::from(
        "  collective           form         size from  run by  calls, all ranks         bytes  exposed s  transfer s  hidden s\n",
    );
    for (
        (name, is_nonblocking, size, by),
        Totals { calls, bytes, exposed, transfer, hidden, .. },
    ) in rows
    {
        let form = if is_nonblocking { "nonblocking" } else { "blocking" };
        let (size, [exposed, transfer, hidden]) =
            (Bytes(size), [exposed, transfer, hidden].map(mean));
        text += &format!(
            "  {name:<20} {form:<12} {size:>9}  {by:<6} {calls:>17} {bytes:>13} {exposed:>10.4} {transfer:>11.4} {hidden:>9.4}\n"
        );
    }
    text
}

/// For a job that offloaded nothing. Waiting for late ranks and point-to-point calls would stay as they are.
fn advice(ranks: &[Measured]) -> String {
    let is_idle =
        |(sort, _): &(Sort, Totals)| matches!(sort.taker, Err(Reason::Off | Reason::NoAgent));
    if !ranks.iter().flat_map(|rank| &rank.totals).any(is_idle) {
        return String::new();
    }
    let saved = percent(ranks, |sort, totals| {
        let quicker = totals.transfer * sort.saving.percent.into() / 100;
        let trips = sort.saving.trips.mul_f64(totals.runs as f64);
        ((quicker + totals.meanwhile).min(totals.transfer) + trips).min(totals.exposed)
    });
    let net = saved - percent(ranks, |sort, totals| sort.saving.delay.mul_f64(totals.runs as f64));
    let verdict = if net >= WORTHWHILE_PERCENT { "should pay" } else { "would not pay" };
    let (effect, share) = if net > -0.05 { ("save", net.max(0.0)) } else { ("cost", -net) };
    format!("dpucoll: offloading {verdict}: it would {effect} about {share:.1}% of the wall time\n")
}
