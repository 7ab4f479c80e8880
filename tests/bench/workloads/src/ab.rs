//! Apache's benchmark, from this machine against the guest's Apache: five clients, one 10 KB page.

use std::process::Command;

use crate::figure::number_after;
use crate::{Figure, Recorder};

const CLIENTS: &str = "5";
const PAGE_BYTES: f64 = 10240.0;

#[derive(Clone, Copy)]
pub enum Load {
    Requests(u32),
    Seconds(u32),
}

/// Records the rate as `name`, and beside it the rest of the paper's Figure 13.
pub fn ab(name: &str, server: &str, load: Load, recorder: &mut dyn Recorder) {
    let mut ab = Command::new("ab");
    ab.args(["-q", "-s", "300", "-c", CLIENTS]);
    match load {
        Load::Requests(count) => ab.args(["-n", &count.to_string()]),
        // Without a count, a time limit stands for 50,000 requests at most.
        Load::Seconds(limit) => ab.args(["-t", &limit.to_string(), "-n", "5000000"]),
    };
    recorder.measuring(true);
    let output = ab.arg(format!("http://{server}/page")).output().expect("ab, of apache2-utils");
    recorder.measuring(false);
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    let requests = check(&report).unwrap_or_else(|why| panic!("{name}: {why}:\n{report}"));

    let number = |label| number_after(&report, label);
    let rate = Figure::rate(name, number("Requests per second:"), "requests/s");
    recorder.record(rate.doing(requests, "request"));
    recorder.record(Figure::cost(format!("{name}-latency"), number("Time per request:"), "ms"));
    recorder.record(Figure::cost(format!("{name}-longest"), number("100%"), "ms"));
    recorder.record(Figure::rate(format!("{name}-transfer"), number("Transfer rate:"), "KiB/s"));
}

/// The number of requests, if each was answered with the page.
fn check(report: &str) -> Result<f64, &'static str> {
    if number_after(report, "Failed requests:") != 0.0 {
        return Err("requests failed");
    }
    if report.contains("Non-2xx") || number_after(report, "Document Length:") != PAGE_BYTES {
        return Err("that is not the page");
    }
    Ok(number_after(report, "Complete requests:"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_request_or_another_page_is_no_result() {
        let good = "Document Length: 10240 bytes\nComplete requests: 50\nFailed requests: 0\n";
        assert_eq!(check(good), Ok(50.0));
        assert!(check(&good.replace("requests: 0", "requests: 1")).is_err());
        assert!(check(&good.replace("10240", "196")).is_err());
        assert!(check(&format!("{good}Non-2xx responses: 3\n")).is_err());
    }
}
