FROM debian-root
RUN install -d -o postgres -m 700 /var/lib/postgresql/data /run/postgresql && ln -s /usr/lib/postgresql/*/bin /postgres
ENV PGDATA=/var/lib/postgresql/data
USER postgres
STOPSIGNAL SIGINT
CMD if [ ! -e $PGDATA/PG_VERSION ]; then \
        printenv POSTGRES_PASSWORD >/tmp/password \
     && /postgres/initdb --no-sync --encoding UTF8 --username "$POSTGRES_USER" --pwfile /tmp/password \
     && echo "host all all all scram-sha-256" >>$PGDATA/pg_hba.conf \
     && echo "CREATE DATABASE $POSTGRES_USER" | /postgres/postgres --single postgres; \
    fi && exec /postgres/postgres -h '*'
