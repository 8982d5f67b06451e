//! InfiniBand and RoCE ports, through `/sys/class/infiniband`.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use systrace_recording::{fault, proto::Fault};

use crate::{clock, collectors::lasting::LastingFaults};

/// Each fault with the counters whose rise it is. Only mlx5 has those in `hw_counters`.
const COUNTERS: [(&str, &[&str]); 4] = [
    (fault::PORT_DOWN, &["counters/link_downed"]),
    (
        fault::PORT_ERRORS,
        &["counters/symbol_error", "counters/port_rcv_errors", "counters/link_error_recovery"],
    ),
    (
        fault::PORT_RETRIES,
        &[
            "hw_counters/local_ack_timeout_err",
            "hw_counters/packet_seq_err",
            "hw_counters/roce_adp_retrans",
        ],
    ),
    (fault::CONGESTION, &["counters/port_xmit_discards", "hw_counters/rp_cnp_handled"]),
];
/// A port is slow beside others only if this many like it are faster, and none is as slow.
const MIN_FASTER_PORTS: usize = 3;

#[derive(Default)]
pub struct Ports {
    /// By name, each as it was last read, and the highest rate that it has had.
    known: BTreeMap<String, (Port, f64)>,
    lasting: LastingFaults,
}

struct Port {
    /// Its adapter's model and its link layer.
    sort: [Option<String>; 2],
    /// In Gb/s. `None` unless it is active.
    rate: Option<f64>,
    /// A counter that cannot be read is left out.
    counters: BTreeMap<&'static str, u64>,
}

impl Ports {
    pub fn poll(&mut self, folder: &Path) -> Vec<Fault> {
        let ports = entries(folder).flat_map(|adapter| entries(&adapter.join("ports")));
        let ports = BTreeMap::from_iter(ports.filter_map(|it| Port::read(&it)));
        self.update(ports, clock::now_ns())
    }

    fn update(&mut self, ports: BTreeMap<String, Port>, time_ns: u64) -> Vec<Fault> {
        let (mut faults, mut present) = (Vec::new(), Vec::new());
        for (name, port) in &ports {
            let Some((before, best)) = self.known.get(name) else { continue };
            let fault = |what| Fault::new(what, &format!("port {name}"), time_ns);
            for (what, counters) in COUNTERS {
                // A counter that has fallen was reset or has wrapped, and says nothing this time.
                let rise =
                    |it: &&str| port.counters.get(it)?.checked_sub(*before.counters.get(it)?);
                let count = counters.iter().filter_map(rise).fold(0, u64::saturating_add);
                faults.extend((count > 0).then(|| Fault { count, ..fault(what) }));
            }
            let alike = ports.iter().filter(|(other, it)| *other != name && it.sort == port.sort);
            let rates = Vec::from_iter(alike.filter_map(|(_, it)| it.rate));
            let slowest =
                rates.iter().copied().reduce(f64::min).filter(|_| rates.len() >= MIN_FASTER_PORTS);
            match (port.rate, best.max(slowest.unwrap_or(0.0))) {
                // A port that has never been up is not cabled.
                (None, _) if *best > 0.0 => present.push(fault(fault::PORT_DOWN)),
                (Some(rate), usual) if rate < usual => {
                    present.push(Fault {
                        detail: format!("{rate} Gb/s in place of {usual}"),
                        ..fault(fault::SLOW_PORT)
                    });
                }
                _ => {}
            }
        }
        let with_best = |(name, port): (String, Port)| {
            let best = self.known.get(&name).map_or(0.0, |it| it.1).max(port.rate.unwrap_or(0.0));
            (name, (port, best))
        };
        self.known = ports.into_iter().map(with_best).collect();
        faults.extend(self.lasting.update(present));
        faults
    }
}

impl Port {
    /// With its name, such as `mlx5_0:1`. `None` if its state cannot be read.
    fn read(folder: &Path) -> Option<(String, Self)> {
        let text = |name: &str| Some(fs::read_to_string(folder.join(name)).ok()?.trim().to_owned());
        let (adapter, number) = (folder.ancestors().nth(2)?.file_name()?, folder.file_name()?);
        let rate = match text("state").filter(|it| it.contains(": "))?.ends_with("ACTIVE") {
            true => Some(text("rate")?.split_once(" Gb/sec")?.0.parse().ok()?),
            false => None,
        };
        let names = COUNTERS.iter().flat_map(|(_, names)| *names);
        let counters = names.filter_map(|&name| Some((name, text(name)?.parse().ok()?))).collect();
        let sort = ["../../hca_type", "link_layer"].map(text);
        Some((format!("{}:{}", adapter.display(), number.display()), Self { sort, rate, counters }))
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The faults of five ports, after `changes` to the files of the first, one for each poll.
    fn faults(first_rate: u32, changes: &[(&str, &str)]) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        let folder = |number: u32| root.path().join(format!("mlx5_{number}/ports/1"));
        for number in 0..5 {
            fs::create_dir_all(folder(number).join("counters")).unwrap();
            let rate = format!("{} Gb/sec (4X NDR)\n", if number == 0 { first_rate } else { 400 });
            let state = if number == 4 { "1: DOWN\n" } else { "4: ACTIVE\n" };
            for (name, text) in
                [("state", state), ("rate", &rate), ("counters/symbol_error", "90\n")]
            {
                fs::write(folder(number).join(name), text).unwrap();
            }
        }
        let (mut ports, mut found) = (Ports::default(), Vec::new());
        for second in 0..8_u64 {
            if let Some((name, text)) = changes.get((second as usize).wrapping_sub(1)) {
                fs::write(folder(0).join(name), text).unwrap();
            }
            let all = (0..5).filter_map(|number| Port::read(&folder(number))).collect();
            found.extend(ports.update(all, second * 1_000_000_000));
        }
        found
            .iter()
            .map(|it| format!("{} {} {}{}", it.part, it.name, it.count, it.detail))
            .collect()
    }

    #[test]
    fn only_a_rise_or_a_fall_from_the_usual_is_a_fault() {
        let errors = |text| ("counters/symbol_error", text);
        assert_eq!(faults(400, &[]), [""; 0]);
        assert_eq!(faults(400, &[errors("95")]), ["port mlx5_0:1 port errors 5"]);
        assert_eq!(faults(400, &[errors("2"), errors("3")]), ["port mlx5_0:1 port errors 1"]);
        assert_eq!(faults(400, &[errors(""), errors("N/A (no PMA)"), errors("90")]), [""; 0]);
        assert_eq!(faults(400, &[("state", "1: DOWN")]), ["port mlx5_0:1 port down 0"]);
        assert_eq!(faults(200, &[]), ["port mlx5_0:1 slow port 0200 Gb/s in place of 400"]);
        assert_eq!(faults(400, &[("rate", "40"), ("state", "")]), [""; 0]);
    }
}
