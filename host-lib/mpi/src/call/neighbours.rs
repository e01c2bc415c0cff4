//! A rank's neighbours in a communicator's topology.

use crate::host::{ABI, Word, array, out};

/// The other end of one block. Blocks between two ranks match by tag, and then in order.
#[derive(Clone, Copy)]
pub struct Edge {
    /// `None` beyond the border of a grid.
    pub peer: Option<u32>,
    pub tag: u64,
}

/// The edges of the blocks that it sends, and of those that it receives. `None` without a topology.
pub fn of(communicator: Word, rank: u32) -> Option<[Vec<Edge>; 2]> {
    let mut topology = -1i32;
    host!("Topo_test", communicator, out(&mut topology));
    let edges = |peers: &[i32], tag: fn(u64) -> u64| {
        let edge =
            |(peer, index): (&i32, u64)| Edge { peer: u32::try_from(*peer).ok(), tag: tag(index) };
        peers.iter().zip(0..).map(edge).collect()
    };
    let (mut ins, mut outs) = (0usize, 0usize);
    match ABI.topologies.iter().position(|known| *known == topology)? {
        0 => {
            host!("Cartdim_get", communicator, out(&mut ins));
            let mut peers = vec![0i32; 2 * ins];
            for (dimension, [below, above]) in peers.as_chunks_mut().0.iter_mut().enumerate() {
                host!("Cart_shift", communicator, dimension, 1, out(below), out(above));
            }
            // What goes down arrives from above, even where both neighbours are one rank.
            Some([edges(&peers, |index| index), edges(&peers, |index| index ^ 1)])
        }
        1 => {
            host!("Graph_neighbors_count", communicator, rank, out(&mut ins));
            let mut peers = vec![0i32; ins];
            host!("Graph_neighbors", communicator, rank, ins, array(&mut peers));
            Some([edges(&peers, |_| 0), edges(&peers, |_| 0)])
        }
        _ => {
            host!(
                "Dist_graph_neighbors_count",
                communicator,
                out(&mut ins),
                out(&mut outs),
                out(&mut 0i32)
            );
            let (mut sources, mut targets, mut weights) =
                (vec![0i32; ins], vec![0i32; outs], vec![0i32; ins + outs + 1]);
            let weights = array(&mut weights);
            host!(
                "Dist_graph_neighbors",
                communicator,
                ins,
                array(&mut sources),
                weights,
                outs,
                array(&mut targets),
                weights
            );
            Some([edges(&targets, |_| 0), edges(&sources, |_| 0)])
        }
    }
}
