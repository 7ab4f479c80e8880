//! `xoar audit`: questions to the audit database, which needs no running host, or to the records
//! of a host that has none.

mod connection;
mod copy;
mod credentials;
mod verify;
mod zone;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use audit_db::query::{Analyst, Guest, Window};
use audit_db::report::{Report, visible};
use audit_db::schema;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::output;
use crate::session::Session;
use connection::Purpose;

const MAX_RECORDS: u32 = 1_000_000;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    server: connection::Server,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the guests that depended on a service VM, and when
    Exposed {
        service: String,
        /// Only the Guests of this Kubernetes namespace
        #[arg(long, short)]
        namespace: Option<String>,
        /// Show each guest's Kubernetes namespace and Guest
        #[arg(long, short = 'A', conflicts_with = "namespace")]
        all_namespaces: bool,
        #[command(flatten)]
        period: Period,
        #[command(flatten)]
        reach: Reach,
        #[command(flatten)]
        view: View,
    },
    /// List the guests that depended on a version or image of a service VM
    Version {
        /// A version, 8 or more digits of an image's hash, or a service VM for all its versions
        #[arg(value_name = "NAME-OR-HASH")]
        wanted: String,
        /// Only the service VMs of this name
        #[arg(long, value_name = "NAME")]
        service: Option<String>,
        #[command(flatten)]
        reach: Reach,
        #[command(flatten)]
        view: View,
    },
    /// Follow a guest across hosts, through its migrations, saves, restores and reboots
    #[command(mut_arg("host", |host| host.help("Only the guest of that name that has been on this host")))]
    Guest {
        name: String,
        /// The name is that of a Guest in this Kubernetes namespace
        #[arg(long, short, conflicts_with_all = ["owner", "records"])]
        namespace: Option<String>,
        /// Only the guest of that name of this Toolstack
        #[arg(long, value_name = "TOOLSTACK")]
        owner: Option<String>,
        /// List the service VMs and versions that it depended on
        #[arg(long)]
        services: bool,
        /// Also those that its Toolstacks depended on
        #[arg(long, requires = "services")]
        via_toolstacks: bool,
        /// Print its records
        #[arg(long, conflicts_with = "services")]
        records: bool,
        #[command(flatten)]
        period: Period,
        #[command(flatten)]
        view: View,
    },
    /// List captures, saves, restores and migrations
    Moves {
        /// Only those of a VM with this name
        #[arg(long, value_name = "NAME")]
        vm: Option<String>,
        #[command(flatten)]
        period: Period,
        #[command(flatten)]
        view: View,
    },
    /// Find the capture that made a core file; the status is 1 if the log has no such hash
    Core {
        file: PathBuf,
        #[command(flatten)]
        view: View,
    },
    /// Show the VMs, images and links at a moment
    At {
        #[arg(required = true)]
        time: Vec<String>,
        #[command(flatten)]
        view: View,
    },
    /// Print records
    Log {
        #[command(flatten)]
        period: Period,
        /// Only records that name this VM
        #[arg(long, value_name = "NAME")]
        vm: Option<String>,
        /// Only records of this kind, such as create, link or refusal
        #[arg(long)]
        kind: Option<String>,
        /// Only this many of the newest
        #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_RECORDS)))]
        limit: u32,
        #[command(flatten)]
        view: View,
    },
    /// Check each host's hash chain; the status is 1 if records were changed, moved or lost
    Verify(verify::Options),
    /// Install or upgrade the schema in your own database, and admit hosts and analysts
    Init {
        /// Admit a host, whose role is host-NAME unless you name one
        #[arg(long = "host", value_name = "NAME[=ROLE]")]
        hosts: Vec<String>,
        /// Let a role read the log
        #[arg(long = "analyst", value_name = "ROLE")]
        analysts: Vec<String>,
    },
    /// Make certificates for your own database, its hosts and its analysts
    Credentials(credentials::Options),
    /// Run psql as an analyst, on the lab's database or the records of a host that has none
    Psql {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

#[derive(clap::Args)]
struct Period {
    /// Such as 2025-03-01T14:30:00Z, "2025-03-01 14:30", 2025-03-01 or "2h ago"
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// A date alone includes that day
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
    /// A single instant
    #[arg(long, value_name = "TIME", conflicts_with_all = ["from", "to"])]
    at: Option<String>,
}

impl Period {
    fn window(&self) -> Window<'_> {
        match &self.at {
            Some(instant) => Window::At(instant),
            None => Window::Between(self.from.as_deref(), self.to.as_deref()),
        }
    }
}

#[derive(clap::Args)]
struct Reach {
    /// Also count what a guest's Toolstack depended on, such as the NetBack of its API
    #[arg(long)]
    via_toolstacks: bool,
}

#[derive(clap::Args)]
struct View {
    /// Only this host
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Read and show times in this zone, such as UTC, Europe/Paris or +02:00 [default: this machine's]
    #[arg(long, allow_hyphen_values = true)]
    zone: Option<String>,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Table,
    Json,
    Csv,
    /// A timeline on one page
    Html,
}

pub fn run(session: &Session, Options { command, server }: Options) -> Result<()> {
    let ask = |view: &View, question: &dyn Fn(&Analyst) -> Result<Report, audit_db::Error>| {
        let zone = view.zone.clone().unwrap_or_else(zone::local);
        let format = if session.json { Format::Json } else { view.format };
        // Nothing is printed until a database that was started for this has been stopped again.
        let (report, page) = server.with_database(session, Purpose::Ask, |database| {
            let analyst = Analyst::new(database, &zone, view.host.as_deref())?;
            let report = question(&analyst)?;
            let page = matches!(format, Format::Html).then(|| analyst.html(&report)).transpose()?;
            Ok((report, page.unwrap_or_default()))
        })?;
        print(&report, &page, format)
    };
    match &command {
        Command::Exposed { service, namespace, all_namespaces, period, reach, view }
            if namespace.is_some() || *all_namespaces =>
        {
            let (namespace, window) = (namespace.as_deref(), period.window());
            ask(view, &|it| it.fleet_exposed(service, namespace, window, reach.via_toolstacks))
        }
        Command::Guest {
            name,
            namespace: Some(namespace),
            services,
            via_toolstacks,
            period,
            view,
            ..
        } => ask(view, &|analyst| match services {
            true => analyst.fleet_exposure_of(namespace, name, period.window(), *via_toolstacks),
            false => analyst.fleet_lineage(namespace, name, period.window()),
        }),
        Command::Exposed { service, period, reach, view, .. } => {
            ask(view, &|analyst| analyst.exposed(service, period.window(), reach.via_toolstacks))
        }
        Command::Version { wanted, service, reach, view } => {
            ask(view, &|analyst| analyst.version(wanted, service.as_deref(), reach.via_toolstacks))
        }
        Command::Guest { name, owner, services, via_toolstacks, records, period, view, .. } => {
            let (guest, window) = (Guest { name, owner: owner.as_deref() }, period.window());
            ask(view, &|analyst| match (services, records) {
                (true, _) => analyst.exposure_of(guest, window, *via_toolstacks),
                (_, true) => analyst.records_of(guest, window, MAX_RECORDS),
                _ => analyst.lineage(guest, window),
            })
        }
        Command::Moves { vm, period, view } => {
            ask(view, &|analyst| analyst.moves(period.window(), vm.as_deref()))
        }
        Command::Core { file, view } => {
            let hash = sha256(file).with_context(|| format!("cannot read {}", file.display()))?;
            ask(view, &|analyst| analyst.capture(&hash))
        }
        Command::At { time, view } => ask(view, &|analyst| analyst.at(&time.join(" "))),
        Command::Log { period, vm, kind, limit, view } => ask(view, &|analyst| {
            analyst.log(period.window(), vm.as_deref(), kind.as_deref(), *limit)
        }),
        Command::Verify(options) => verify::run(session, &server, options),
        Command::Init { hosts, analysts } => init(session, &server, hosts, analysts),
        Command::Credentials(options) => credentials::run(session, options),
        Command::Psql { arguments } => server.psql(session, arguments),
    }
}

fn sha256(file: &Path) -> io::Result<String> {
    let (mut file, mut hash) =
        (BufReader::with_capacity(1 << 20, File::open(file)?), Sha256::new());
    while let chunk @ [_, ..] = file.fill_buf()? {
        hash.update(chunk);
        let length = chunk.len();
        file.consume(length);
    }
    Ok(hex::encode(hash.finalize()))
}

fn init(
    session: &Session,
    server: &connection::Server,
    hosts: &[String],
    analysts: &[String],
) -> Result<()> {
    let hosts = Vec::from_iter(hosts.iter().map(|host| credentials::host_and_role(host)));
    server.with_database(session, Purpose::Administer, |database| {
        schema::migrate(database)?;
        hosts.iter().try_for_each(|(host, role)| schema::add_host(database, host, role))?;
        Ok(analysts.iter().try_for_each(|role| schema::add_analyst(database, role))?)
    })?;
    let roles =
        Vec::from_iter(hosts.iter().map(|(host, role)| json!({ "host": host, "role": role })));
    session.show(&json!({ "schema": schema::VERSION, "hosts": roles, "analysts": analysts }), |_| {
        say!("The audit log has schema {}.", schema::VERSION);
        for (host, role) in &hosts {
            say!("{host} writes as {role}: that is its user= in host.cfg, and its certificate's common name.");
        }
        analysts.iter().for_each(|role| say!("{role} may read the log."));
    })
}

/// The question and the zone go to the standard error, so that the rest can be cut and piped.
fn print(report: &Report, page: &str, format: Format) -> Result<()> {
    note!("{} (times in {}): {} rows", visible(&report.title), report.zone, report.rows.len());
    report.gaps.iter().for_each(|gap| note!("warning: {gap}"));
    match format {
        Format::Table => {
            let header =
                report.columns.iter().map(|column| column[..1].to_uppercase() + &column[1..]);
            let rows = report.rows.iter().map(|row| {
                report.columns.iter().map(|column| visible(&row.text(column))).collect()
            });
            output::rows([header.collect()].into_iter().chain(rows));
        }
        Format::Json => output::json(&report.rows)?,
        Format::Csv => output::write(report.csv().as_bytes()),
        Format::Html => output::write(page.as_bytes()),
    }
    Ok(())
}
